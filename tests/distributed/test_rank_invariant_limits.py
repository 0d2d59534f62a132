"""What rank_invariant covers with fully_shard, what it refuses, and the memory that it takes."""

import math
import os
import signal
import sys
import warnings
from functools import partial

import invariant
import pytest
import ranks
import support
import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from onward import Callback, cli
from onward.distributed.tree import terms_of
from onward.errors import InputError, OnwardWarning
from onward.metrics import MeanMetric


def job(run_dir=None, **settings):
    defaults = {"grad_agg_freq": 7, "max_steps": 6, "data": toy.Noisy(32), "summary_freq": 3}
    return toy.job(run_dir, rank_invariant=True, **defaults | settings)


def normed():
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))


def sharded(make=normed, shape=None, **options):
    model, mesh = make(), init_device_mesh("cpu", shape or (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def sharded_job(run_dir=None, model=sharded, **settings):
    def build():
        if not dist.is_initialized():  # Onward makes no group for one process.
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return model()

    return job(run_dir, model=build, **{"grad_clip_max_norm": 0.5} | settings)


def twice_with_weights(model, batch):
    x, y, ids = batch
    model.last = (model(x) - model(x * 2) - y)[ids % 3 == 0]
    return {"loss": (model.last**2).mean(), "weight": len(model.last), "outputs": (y, y)}


SHARDED = {
    "clipping and buffers": sharded_job,
    "two calls, and weights": partial(sharded_job, loss_fn=twice_with_weights),
    "mixed precision": partial(
        sharded_job,
        model=partial(sharded, toy.net, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return invariant.run_all(SHARDED, tmp_path_factory.mktemp("runs"), (1, 2, 3))


@pytest.mark.parametrize("name", SHARDED)
def test_shards_have_the_same_bits_on_any_number_of_ranks(outcomes, name):
    invariant.assert_all_equal(outcomes[name])


def test_shards_go_on_with_other_ranks_and_agree_with_the_whole_model(outcomes, tmp_path):
    def interrupted(rank):
        with pytest.raises(SystemExit):
            term = toy.At(2, lambda run: signal.raise_signal(signal.SIGTERM))
            sharded_job(tmp_path / "moved", callbacks=[term]).fit()

    ranks.results(2, interrupted)
    moved = ranks.results(4, lambda rank: invariant.finish(sharded_job, tmp_path / "moved"))[0]
    assert moved == outcomes["clipping and buffers"][1, 0]
    assert ranks.results(1, lambda rank: sharded_job(tmp_path / "moved").replay(1))[0].matches
    job(tmp_path / "whole", model=normed, grad_clip_max_norm=0.5).fit()
    logs = support.read_log(tmp_path / "moved"), support.read_log(tmp_path / "whole")
    torch.testing.assert_close(*logs, rtol=1e-5, atol=1e-5)


def test_a_yaml_job_is_sharded_in_one_process_too(tmp_path):
    (text := tmp_path / "text.txt").write_text("to be, or not to be, that is the question. " * 30)
    sizes = ["model.layers=1", "model.width=8", "model.context=8", "training.batch_size=4"]
    steps = ["training.max_steps=3", "training.grad_agg_freq=3", "training.rank_invariant=true"]

    def train(name, rank):
        if name == "alone":
            del os.environ["RANK"], os.environ["WORLD_SIZE"]
        job = ["gpt", f"data.path={text}", "shard=true", *sizes, *steps]
        sys.argv = ["onward", "train", *job, f"run_dir={tmp_path / name}"]
        with pytest.raises(SystemExit, match="0"):
            cli.main()

    ranks.results(1, partial(train, "alone"))
    ranks.results(2, partial(train, "two"))
    assert support.untimed_log(tmp_path / "alone") == support.untimed_log(tmp_path / "two")
    assert not (support.checkpoint_path(tmp_path / "alone") / "model.safetensors").exists()


def test_a_sharded_model_goes_on_to_an_ordinary_run():
    def main(rank):
        model = job(model=partial(sharded, toy.net), max_steps=1).state.model
        for flag in (True, False):
            optimizer = partial(torch.optim.SGD, lr=0)
            options = {"optimizer": optimizer, "max_steps": 1, "rank_invariant": flag}
            toy.job(model=lambda: model, **options).fit()
            yield model[0].weight.grad.full_tensor()

    torch.testing.assert_close(*ranks.results(2, lambda rank: [*main(rank)])[0])


class Carrying(nn.Sequential):
    """`carry(self, output)` gives the output to return."""

    def __init__(self, carry):
        super().__init__(*toy.net())
        self.carry, self.calls, self.generator = carry, 0, torch.Generator().manual_seed(0)
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, x):
        return self.carry(self, super().forward(x))


def counting(model, output):
    model.calls += 1
    return output


def less_a_running_mean(model, output):
    model.level.lerp_(output.detach().mean(), 0.1)
    return output - model.level


def by_the_first_batch(model, output):
    return output / vars(model).setdefault("scale", output.detach().std())


def by_the_longest_in_validation(model, output):
    if not model.training:
        model.level = model.level.maximum(output.abs().max())
    return output * model.level.exp()


def in_the_backward_pass(model, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * model.level.add_(1))
    return output


class Baseline:
    """A loss with a running mean, which it begins to use after `delay` calls."""

    def __init__(self, delay=0):
        self.mean, self.delay = 0.0, iter(range(delay, 0, -1))

    def __call__(self, model, batch):
        result = toy.regression_loss(model, batch)
        if model.training and not next(self.delay, 0):
            self.mean = 0.9 * self.mean + 0.1 * result["loss"].item()
        return result | {"loss": result["loss"] / (1 + self.mean)}


class SavedBaseline(Baseline, Callback):
    pass


def with_a_callbacks_baseline():
    baseline = SavedBaseline()
    return job(loss_fn=lambda model, batch: baseline(model, batch), callbacks=[baseline])


class Experts(nn.Sequential):
    """Each rank's batch goes to another one."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1))

    def forward(self, x):
        return self[1 + dist.get_rank()](self[0](x))


def communicating(model, batch):
    dist.all_reduce(torch.ones(1))
    return toy.regression_loss(model, batch)


def carrying(carry):
    return partial(job, model=partial(Carrying, carry))


def embedding(**options):
    def loss_fn(model, batch):
        return {"loss": model(batch[2]).sum(), "outputs": (batch[1], batch[1])}

    model, optimizer = partial(nn.Embedding, 32, 4, **options), torch.optim.SGD
    return partial(job, model=model, optimizer=optimizer, loss_fn=loss_fn)


def with_a_plain_parameter(weights):
    return torch.optim.AdamW([*weights, nn.Parameter(torch.ones(()))])


def own_stream():
    toy.job()  # which joins the ranks
    return job(data=toy.Stream(20, first=20 * dist.get_rank()))


REFUSED = {
    "too few for 2 ranks": partial(job, grad_agg_freq=1),
    "SyncBatchNorm": partial(job, model=lambda: nn.SyncBatchNorm.convert_sync_batchnorm(normed())),
    "a stream of its own": own_stream,
    "loss_fn communicates": partial(job, loss_fn=communicating),
    "communicates with the other": partial(sharded_job, loss_fn=communicating),
    "changes calls,": carrying(lambda m, output: counting(m, output) * min(1, m.calls / 99)),
    "changes generator,": carrying(lambda m, output: output + torch.rand(1, generator=m.generator)),
    "changes level,": carrying(less_a_running_mean),
    "changes scale,": carrying(by_the_first_batch),
    "A batch's pass changes level,": carrying(by_the_longest_in_validation),
    "changes loss_fn.mean,": partial(job, loss_fn=Baseline()),
    "pass changes loss_fn.mean,": partial(job, loss_fn=Baseline(delay=15)),
    "changes SavedBaseline.mean,": with_a_callbacks_baseline,
    "use different parameters": partial(
        sharded_job, model=partial(sharded, Experts), grad_agg_freq=2
    ),
    "changes the parameter weight": embedding(max_norm=0.5),
    "parse gradients": embedding(sparse=True),
    "has set 2 during": partial(job, callbacks=[toy.At(1, lambda _: torch.set_num_threads(2))]),
    "hybrid sharding": partial(
        sharded_job,
        model=lambda: fully_shard(
            normed(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        ),
    ),
    "Adafactor gives other bits": partial(sharded_job, optimizer=torch.optim.Adafactor),
    "all trained parameters must be": partial(sharded_job, optimizer=with_a_plain_parameter),
    "reduce in float32": partial(
        sharded_job, model=partial(sharded, toy.net, mp_policy=MixedPrecisionPolicy(torch.float16))
    ),
}


class ByRank(Callback):
    def on_step_end(self, run):
        run.log(same=math.nan, mine=run.rank)


WARNED = {
    "The passes change calls,": carrying(counting),
    "The passes change level,": carrying(in_the_backward_pass),
    "change level, by": carrying(lambda m, out: out + 0 * m.level.fill_(not m.training)),
    "No optimizer has 0.weight": partial(job, optimizer=lambda it: torch.optim.SGD([*it][1:])),
    "different values for mine,": partial(job, callbacks=[ByRank()]),
    "updated outside loss_fn": partial(job, callbacks=[toy.At(1, lambda _: MeanMetric()(1.0))]),
}


@pytest.fixture(scope="module")
def messages():
    def main(rank):
        for make in (REFUSED | WARNED).values():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", OnwardWarning)
                try:
                    make().fit()
                except InputError as error:
                    yield "refused", str(error)
                else:
                    yield "warned", " ".join(str(warning.message) for warning in caught)

    return dict(zip(REFUSED | WARNED, ranks.results(2, lambda r: [*main(r)])[0], strict=True))


@pytest.mark.parametrize("reason", REFUSED | WARNED)
def test_what_depends_on_the_ranks_is_named(messages, reason):
    kind, message = messages[reason]
    assert kind == ("refused" if reason in REFUSED else "warned") and reason in message


def test_the_check_of_a_pass_leaves_no_mark_and_lets_caches_and_kept_outputs_pass():
    def keeping(model, output):
        model.last = output * 2
        vars(model).setdefault("cache", torch.arange(3))
        return output

    def taking_apart(model, batch):
        return toy.regression_loss(model, [batch.pop(0) for _ in range(3)])

    with warnings.catch_warnings():
        warnings.simplefilter("error", OnwardWarning)
        (trainer := carrying(keeping)(loss_fn=taking_apart)).fit()
    (plain := job()).fit()
    assert invariant.bits_of(trainer) == invariant.bits_of(plain)
    with pytest.warns(OnwardWarning, match="calls"):
        (trainer := carrying(counting)(max_steps=2)).fit()
    assert trainer.state.model.calls == 2 * 7 + 4  # and a validation


def test_the_script_gets_its_threads_back():
    trainer = toy.dial(torch.ones(4), rank_invariant=True, max_steps=1)
    torch.set_num_threads(2)
    try:
        trainer.fit()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_every_batch_goes_to_one_rank_in_whole_subtrees():
    for size in range(1, 12):
        for batches in range(70):
            shares = [terms_of(rank, size, batches) for rank in range(size)]
            assert sorted(sum(shares, ())) == [*range(batches)]
            assert max(map(len, shares)) == len(shares[0]) == math.ceil(batches / size)
            for share in shares:
                while share:
                    length = 2 ** int(math.log2(len(share)))
                    assert share[0] % length == 0 and share[length - 1] == share[0] + length - 1
                    share = share[length:]


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made in the block have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not result.is_meta and not function.is_view:
            storage = result.untyped_storage()
            self.live[StorageWeakRef(storage)] = storage.nbytes()
        self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_a_rank_holds_few_copies_of_the_gradient():
    def copies(batches):
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 256), nn.Linear(256, 256))
        settings = {"rank_invariant": True, "batch_size": 1, "grad_agg_freq": batches, "lr": 0}
        data = torch.ones(batches, 512)
        trainer = toy.dial(data, lambda m, x: m(x).sum(), model=model, max_steps=2, **settings)
        with PeakMemory() as memory:
            trainer.fit()
        size = sum(weight.nbytes for weight in model.parameters())
        return memory.peak / size - 1  # The update's results are the parameters themselves.

    counts = (3, 4, 11, 22, 45)
    for rank, found in enumerate(ranks.results(3, lambda rank: [*map(copies, counts)])):
        for batches, held in zip(counts, found, strict=True):
            assert 1 <= held <= math.log2(len(range(rank, batches, 3))) + 3, (rank, found)
