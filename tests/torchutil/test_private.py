"""Each use of torch's private API is taken on a tested torch, is left out on a newer one, and gives
the public way's bits."""

import copy
import importlib.util
import multiprocessing
import re
import signal
import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import ranks
import support
import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.fsdp import fully_shard
from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from onward import TrainingConf, setup
from onward.torchutil import modules, private, private_meshes
from onward.weights import load_weights


@pytest.fixture(scope="module")
def public():
    """The module as it loads under a torch from the future."""
    spec = importlib.util.find_spec(private.__name__)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(torch, "__version__", "2.99.0"):
        spec.loader.exec_module(module)
    return module


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=False, wraps=getattr(owner, name))


def both_ways(public, owner, name, use):
    """`use(module)` on each way, and how often each called `owner.name`."""
    results, calls = [], []
    for module in (private, public):
        torch.manual_seed(0)
        with spy(owner, name) as called:
            results.append(use(module))
        calls.append(called.call_count)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return calls


def test_no_other_module_names_a_private_part_of_torch():
    pattern = re.compile(r"\b(torch|dist|nn)(\.\w+)*\._[A-Za-z]")
    sources = (support.ROOT / "src").rglob("*.py")
    naming = {path.name for path in sources if pattern.search(path.read_text())}
    assert naming == {"private.py", "private_meshes.py"}


@pytest.mark.parametrize(
    ("wrap", "part"),
    [(torch.compile, private.COMPILED_PART), (checkpoint_wrapper, private.CHECKPOINTED_PART)],
)
def test_the_wrappers_names_are_torchs_and_are_spelt_in_one_place(wrap, part):
    assert [*dict(wrap(nn.PReLU()).named_children())] == [part]
    sources = (support.ROOT / "src").rglob("*.py")
    assert [path.name for path in sources if part in path.read_text()] == ["private.py"]


def test_backward_goes_past_the_argument_checks(public):
    def gradients(module):
        model = toy.net()
        module.backward(model(torch.randn(3, 4)).sum(), None)
        return [parameter.grad for parameter in model.parameters()]

    assert both_ways(public, torch.autograd, "backward", gradients) == [0, 1]
    assert both_ways(public, torch.autograd.graph.log, "getEffectiveLevel", gradients) == [0, 1]


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, partial(torch.optim.AdamW, fused=True)])
def test_the_optimizers_step_goes_past_the_profilers_label(public, kind, scheduled):
    def parameters(module):
        model = toy.net()
        optimizer = kind(model.parameters())
        if scheduled:
            torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model(torch.randn(3, 4)).sum().backward()
        module.step_of(optimizer)()
        return model.state_dict()

    assert both_ways(public, torch.autograd.profiler, "record_function", parameters) == [0, 1]


def test_the_check_of_finiteness_is_fused(public):
    def verdicts(module):
        check, huge = module.finite_check(), torch.full((2**15,), 3e38)
        kinds = [torch.ones(3), huge, torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.cfloat)]
        found = [
            check([torch.ones(1), kind * factor]) for kind in kinds for factor in (torch.inf, 1)
        ]
        assert found == [False, True] * 4
        return found

    fused, plain = both_ways(public, torch, "_amp_foreach_non_finite_check_and_unscale_", verdicts)
    assert fused > 0 == plain


@pytest.mark.parametrize("factor", [0.3, torch.tensor(0.3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_many_tensors_are_multiplied_at_once(public, factor, dtype):
    def products(module):
        tensors = [torch.randn(100, dtype=dtype), torch.randn(3, 2).to_sparse()]
        module.multiply_each(tensors, factor)
        return [tensor.to_dense() for tensor in tensors]

    assert both_ways(public, torch, "_foreach_mul_", products) == [1, 0]


def test_many_tensors_are_averaged_at_once(public):
    def means(module):
        tensors = [torch.randn(100), torch.randn(3).double()]
        module.lerp_each(tensors, [*map(torch.randn_like, tensors)], 0.001)
        return tensors

    assert both_ways(public, torch, "_foreach_lerp_", means) == [1, 0]


def test_repeated_sparse_indices_are_kept_apart(public):
    tensor = torch.sparse_coo_tensor([[1, 1]], [0.1, 0.2], (3,), check_invariants=True)
    for module, entries in ((private, 2), (public, 1)):
        indices, values, _ = module.sparse_parts(tensor)
        rebuilt = torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True)
        assert len(values) == entries and torch.equal(rebuilt.to_dense(), tensor.to_dense())


def test_a_quantizer_is_known_to_size_its_own_buffers(public):
    modules = [nn.Linear(1, 1), torch.ao.quantization.PerChannelMinMaxObserver()]
    assert [*map(private.sizes_its_own_buffers, modules)] == [False, True]
    assert all(map(public.sizes_its_own_buffers, modules))


@pytest.mark.parametrize(("hooked", "loads"), [(False, [300, 1]), (True, [1, 1])])
def test_a_plain_module_with_many_keys_is_loaded_child_by_child(public, tmp_path, hooked, loads):
    def build():
        return nn.Sequential(*(nn.Linear(1, 1) for _ in range(300)))

    torch.save(saved := build().state_dict(), tmp_path / "weights")
    load, calls = nn.Module.load_state_dict, []
    for module in (private, public):
        model = build()
        if hooked:
            model.register_load_state_dict_post_hook(lambda *_: None)
        with (
            mock.patch.object(modules, "loads_plainly", module.loads_plainly),
            mock.patch.object(nn.Module, "load_state_dict", autospec=True) as called,
        ):
            called.side_effect = load
            load_weights(model, tmp_path / "weights")
        calls.append(called.call_count)
        support.assert_same_tensors(model.state_dict(), saved)
    assert calls == loads


def test_workers_are_ended_without_waiting_for_their_batches(public):
    def first_batch(module):
        others = {*multiprocessing.active_children()}
        loading = [iter(torch.utils.data.DataLoader(torch.arange(99), 3, num_workers=2))]
        workers, batch = {*multiprocessing.active_children()} - others, next(loading[0])
        module.end_workers(loading, workers)
        for worker in workers:
            worker.join(10)
        assert len(workers) == 2 and not loading and not any(w.is_alive() for w in workers)
        return batch, [worker.exitcode == -signal.SIGKILL for worker in workers]

    (batch, killed), (public_batch, public_killed) = map(first_batch, (private, public))
    assert torch.equal(batch, public_batch) and all(killed) and not any(public_killed)


def test_a_module_that_is_compiled_in_place_is_known():
    compiled = copy.deepcopy(plain := nn.Identity())
    compiled.compile()
    assert private.is_compiled_in_place(compiled) and not private.is_compiled_in_place(plain)


def test_broadcasts(public):
    def main(rank):
        def received(module):
            tensors = [torch.rand(2, 3).T + rank, torch.tensor(rank == 0), torch.ones(0)]
            module.broadcast(tensors)
            assert tensors[0].max() < 1 and tensors[1]
            return tensors

        setup(TrainingConf(device="cpu"))
        return both_ways(public, dist, "broadcast", received)

    assert ranks.results(4, main) == [[0, 3]] * 4


def test_the_timeout_of_a_group(public):
    def main(rank):
        dist.init_process_group("gloo", timeout=timedelta(hours=6))
        return [module.timeout_of(dist.group.WORLD) for module in (private, public)]

    assert ranks.results(2, main) == [[timedelta(hours=6)] * 2] * 2


def test_torchrun_waits_for_the_ranks_to_save(public):
    def main(rank):
        public.let_ranks_save(77)
        private.let_ranks_save(88)
        context = mock.Mock(_tail_logs=[])
        PContext.close(context, signal.SIGTERM)  # As the agent of torch 2.11 calls it.
        return LaunchConfig(1, 1, 1).shutdown_timeout, context._close.call_args.kwargs["timeout"]

    if torch.__version__ < "2.13":
        pytest.skip("the public way needs a newer torch")
    assert ranks.results(1, main) == [(77, 88)]


def test_noticing_collectives_and_the_parameters_of_fsdp(public):
    def main(rank):
        def notices(module, work):
            with module.watching_collectives([]) as any_began:
                work()
            return any_began()

        setup(TrainingConf(device="cpu"))
        x = torch.ones(2)
        works = [
            lambda: x.sum() + dist.get_rank(),
            lambda: dist.all_reduce(x),
            lambda: dist.all_gather_object([None, None], rank),
            lambda: dist.recv(x, 0) if rank else dist.send(x, 1),
        ]
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        fully_shard(
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"]
        )
        for find in (private_meshes.fsdp_shards, private_meshes._public_fsdp_shards):
            found = [(id(shard.parameter), shard.mesh) for shard in find(model)]
            assert found == [(id(weight), mesh["dp"]) for weight in model.parameters()]
        with spy(dist.ProcessGroup, "_get_sequence_number_for_group") as counted:
            assert notices(public, works[1]) and not counted.called
        return [[notices(module, work) for work in works] for module in (private, public)]

    assert ranks.results(2, main) == [[[False, True, True, True]] * 2] * 2


NEWER_TORCH = """
import multiprocessing, sys, torch, torch._dynamo
torch.__version__ = "2.99.0"
import toy
from onward.torchutil import private
assert private.end_workers.__name__ == "_public_end_workers"
toy.job(sys.argv[1], num_workers=2, grad_clip_max_norm=0.5).fit()
assert not multiprocessing.active_children()
"""


def test_a_whole_run_with_workers_ends_alike_on_a_newer_torch(tmp_path):
    support.run(sys.executable, "-c", NEWER_TORCH, tmp_path / "newer", cwd=support.ROOT / "tests")
    with spy(torch._C, "_remove_worker_pids") as killed:
        toy.job(tmp_path / "tested", num_workers=2, grad_clip_max_norm=0.5).fit()
    assert killed.called
    support.assert_same_run(tmp_path / "newer", tmp_path / "tested")
