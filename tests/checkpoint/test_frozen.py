"""save_frozen_once stays exact, whatever happens to the frozen parameters."""

import signal

import interruptions
import pytest
import ranks
import support
import torch
import toy
import tuning
from interruptions import job
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from tuning import BASE, BASE_BYTES, HEAD, Each, frozen_files, size_of

from onward import Callback, WeightAverage
from onward.errors import NonFiniteError
from onward.weights import export, load_weights

ONCE = {"save_frozen_once": True}


def exported(source, **options):
    export(source, file := source.parent / "exported.safetensors", **options)
    return {name: tensor.clone() for name, tensor in load_file(file).items()}


def own_keys(run_dir, step=None):
    return load_file(support.checkpoint_path(run_dir, step) / "model.safetensors").keys()


def with_callback(callback):
    return lambda: {"model": tuning.network(), "callbacks": [callback()]}


def nudged_by_the_loss():
    def loss_fn(model, x):
        if model.training:
            tuning.nudge(model[2].weight)
            model[0].bias.data += 0.01
        return interruptions.squared_error(model, x)

    return {"model": tuning.network(), "loss_fn": loss_fn}


def thaw_for_a_while(run):
    run.state.model[2].requires_grad_(2 <= run.step < 5)


class NudgeInValidation(Callback):
    """After the copy that is held, and before the signal that has it saved."""

    def on_validation_start(self, run):
        run.state.model[0].weight.data += 0.01


class CastAtStep3(Callback):
    """To the same bytes under another dtype."""

    def on_step_end(self, run):
        if run.step >= 3:
            spare = run.state.model.spare
            spare.data = spare.data.view(torch.int32)

    on_fit_start = on_step_end


def cast():
    model = tuning.network()
    model.spare = nn.Parameter(torch.randn(5), requires_grad=False)
    optimizer = torch.optim.Adam(model[4].parameters())
    return {"model": model, "optimizer": optimizer, "callbacks": [CastAtStep3()]}


def tied():
    model = tuning.network()
    model.insert(3, nn.Linear(128, 128).requires_grad_(False))
    model[3].weight = model[2].weight
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    return {"model": model, "average": WeightAverage(model, 0.5)}


JOBS = {
    "constant": tuning.plain,
    "a moving teacher": tuning.distilled,
    "moved by the loss": nudged_by_the_loss,
    "one bit, once": with_callback(
        lambda: toy.At(2, lambda r: tuning.nudge(r.state.model[2].weight))
    ),
    "moved in validation": with_callback(NudgeInValidation),
    "unfrozen and frozen again": with_callback(lambda: Each(thaw_for_a_while)),
    "cast": cast,
    "tied and transposed": tied,
}


@pytest.mark.filterwarnings("ignore:The run has added, removed or changed spare")  # Any cast does.
@pytest.mark.parametrize("name", JOBS)
def test_a_run_resumes_to_the_bits_of_one_without_the_key(tmp_path, name):
    build = JOBS[name]
    (straight := job(tmp_path / "straight", build)).fit()
    expected = tuning.state_of(straight)
    for how in interruptions.INTERRUPTIONS:
        settings = ONCE | {"save_in_background": how != "crash"}
        interruptions.interrupt(run_dir := tmp_path / how, build, how, **settings)
        (resumed := job(run_dir, build, **settings)).fit()
        torch.testing.assert_close(tuning.state_of(resumed), expected, rtol=0, atol=0)
        assert support.untimed_log(run_dir) == support.untimed_log(tmp_path / "straight")
        assert frozen_files(run_dir)
        for module, weights in expected.items():
            extra = None if module == "model" else module
            support.assert_same_tensors(exported(run_dir, extra=extra), weights)


def test_each_checkpoint_has_the_weights_of_its_own_step(tmp_path):
    seen = {}

    def change(run):
        if run.step in (2, 3, 7, 8):  # Each second nudge undoes the first.
            tuning.nudge(run.state.model[2].weight)
        if run.step == 5:
            run.state.model[0].weight.data.neg_()
        run.conf.save_frozen_once = run.step != 10
        seen[run.step] = {k: v.clone() for k, v in run.state.model.state_dict().items()}

    run_dir, settings = tmp_path / "run", {"save_network_freq": 1, "keep_checkpoints": 12}
    job(run_dir, tuning.plain, Each(change), **settings | ONCE).fit()
    for step, weights in seen.items():
        load_weights(model := tuning.network(), support.checkpoint_path(run_dir, step))
        support.assert_same_tensors(model.state_dict(), weights)
    moved = {step: own_keys(run_dir, step) - HEAD for step in seen}
    assert {step: keys for step, keys in moved.items() if keys} == {
        2: {"2.weight"},
        5: {"0.weight"},
        7: {"2.weight"},
        10: BASE,
    }


def test_checkpoints_are_small_and_the_frozen_file_is_written_once(tmp_path):
    interruptions.interrupt(tmp_path, tuning.plain, **ONCE)
    (file,) = frozen_files(tmp_path)
    written = file.stat()
    job(tmp_path, tuning.plain, **ONCE).fit()
    assert frozen_files(tmp_path) == [file] and file.stat().st_mtime_ns == written.st_mtime_ns
    assert BASE_BYTES < written.st_size < BASE_BYTES + 1000 and written.st_nlink == 1
    assert all(size_of(path) < BASE_BYTES / 4 for path in tmp_path.glob("checkpoints/*"))


def test_what_a_teacher_shares_with_the_model_is_stored_once(tmp_path):
    job(tmp_path, lambda: tuning.distilled(rate=0), **ONCE).fit()
    assert size_of(tmp_path / "frozen") < 1.1 * BASE_BYTES
    assert size_of(support.checkpoint_path(tmp_path)) < BASE_BYTES / 4


def test_a_teacher_that_was_never_marked_as_frozen_is_stored_once_too(tmp_path):
    job(tmp_path, lambda: {"extras": {"teacher": nn.Linear(128, 128)}}, **ONCE).fit()
    assert size_of(support.checkpoint_path(tmp_path)) < BASE_BYTES / 4


def test_the_key_may_change_at_a_resume_and_an_unneeded_file_is_pruned(tmp_path):
    job(tmp_path / "straight", tuning.plain).fit()
    run_dir = tmp_path / "run"
    for until, once, files in ((2, False, 0), (5, True, 1), (7, False, 1), (None, False, 0)):
        stop = toy.At(until, interruptions.terminate)
        trainer = job(run_dir, tuning.plain, stop, save_frozen_once=once, keep_checkpoints=2)
        try:
            trainer.fit()
        except SystemExit:
            assert trainer.state.step == until
        assert own_keys(run_dir) == (HEAD if once else HEAD | BASE)
        assert len(frozen_files(run_dir)) == files
    support.assert_same_run(run_dir, tmp_path / "straight")


def test_no_copy_of_the_frozen_parameters_is_made_for_a_save_or_a_validation(tmp_path):
    def allocated(run_dir, **settings):
        trainer = job(run_dir, tuning.plain, max_steps=4, **settings)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.fit()
        return max(event.cpu_memory_usage for event in profile.events())

    largest = 4 * 128 * 128
    assert allocated(tmp_path / "once", **ONCE) < largest <= allocated(tmp_path / "each time")


def test_frozen_tensors_of_every_kind_come_back_and_can_still_be_resized(tmp_path):
    def build():
        model, values = tuning.network(), torch.randn(4, 4)
        kinds = {
            "empty": values[:0],
            "scalar": values[1, 1],
            "slice": values[1:, ::2],
            "expanded": values[:1].expand(3, 4),
            "conjugate": torch.complex(values, values).to(torch.complex128).conj(),
            "brain_float": values.bfloat16(),
            "float8": values.to(torch.float8_e4m3fn),
            "flags": values > 0,
            "sparse": values.to_sparse(),
        }
        model.kinds = nn.ParameterDict({k: nn.Parameter(v, False) for k, v in kinds.items()})
        model.register_buffer("observed", torch.zeros(1))
        model.forward = lambda x: nn.Sequential(*[*model][:5])(x)
        return {"model": model, "optimizer": torch.optim.Adam(model[4].parameters())}

    (trainer := job(tmp_path / "run", build, **ONCE)).fit()
    load_weights(other := build()["model"], tmp_path / "run")
    for name, saved in trainer.state.model.kinds.items():
        wide = [t.to_dense().to(torch.complex128) for t in (saved, other.kinds[name])]
        assert torch.equal(*wide), name
    assert exported(tmp_path / "run", trainable=True).keys() == HEAD
    trainer.state.model.observed.resize_(1000)


def test_a_parameter_is_not_saved_if_it_is_frozen_with_a_nan(tmp_path):
    def spoil(run):
        run.state.model[4].bias.requires_grad_(False).data[0] = torch.nan

    with pytest.raises(NonFiniteError, match=r"step 8 .* 4\.bias"):
        job(tmp_path, tuning.plain, toy.At(8, spoil), **ONCE).fit()
    assert support.checkpoint_steps(tmp_path) == [4]


def test_shards_and_replicas_on_other_numbers_of_ranks(tmp_path):
    def move_one_shard(run):
        bias = run.state.model[0].bias.data
        if not hasattr(bias, "to_local"):
            bias[-1] += 1
        elif run.rank == run.world_size - 1:
            bias.to_local()[-1] += 1

    def go(name, until, sharded, **settings):
        def build():
            return {"model": fully_shard(tuning.network()) if sharded else tuning.network()}

        stop = toy.At(until, lambda run: signal.raise_signal(signal.SIGTERM))
        callbacks = stop, toy.At(2, move_one_shard), toy.At(6, move_one_shard)
        settings |= {"batch_size": 6, "keep_checkpoints": 1}
        try:
            job(tmp_path / name, build, *callbacks, **settings).fit()
        except SystemExit:
            assert until is not None
        return size_of(support.checkpoint_path(tmp_path / name))

    def both(until, sharded):
        return go("without", until, sharded), go("with", until, sharded, **ONCE)

    sizes = ranks.results(3, lambda rank: [both(2, True), both(4, True)])[0]
    sizes += ranks.results(2, lambda rank: [both(7, True), both(9, False)])[0]
    sizes += [both(None, False)]
    assert all(whole - small > 0.9 * BASE_BYTES for whole, small in sizes)
    assert size_of(tmp_path / "with" / "frozen") < 1.1 * BASE_BYTES
    support.assert_same_tensors(exported(tmp_path / "with"), exported(tmp_path / "without"))
    assert support.untimed_log(tmp_path / "with") == support.untimed_log(tmp_path / "without")
    # It began in three shards, and only the last rank's part of one tensor has changed.
    assert exported(tmp_path / "with", trainable=True).keys() == HEAD | {"0.bias"}


@pytest.mark.parametrize(
    ("rows", "once", "saves", "times"),
    [(6000, False, True, 1), (6000, True, True, 0), (6000, False, False, 0), (60, False, True, 0)],
)
def test_the_key_is_suggested_when_it_would_save_much(tmp_path, capsys, rows, once, saves, times):
    def build():
        return {"extras": {"teacher": nn.Embedding(rows, 1000)}}

    job(tmp_path if saves else None, build, max_steps=2, save_frozen_once=once).fit()
    lines = [line for line in capsys.readouterr().out.splitlines() if "save_frozen_once" in line]
    assert len(lines) == times and all("24 MB" in line for line in lines)
