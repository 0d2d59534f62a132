"""A resume says when it didn't repeat what came before, and only then."""

import contextlib
import itertools
import re
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import ranks
import support
import torch
import toy
from interruptions import INTERRUPTIONS, assert_resumes_exactly, interrupt, job, squared_error
from torch import nn

from onward import Callback, Data, Run, TrainingConf, TrainState, setup
from onward.errors import DivergenceWarning, OnwardWarning
from onward.physics import Constraint, Problem
from onward.status import read_status


def findings(run_dir):
    last = read_status(run_dir).attempts[-1]
    return last.steps_confirmed, last.diverged_at, last.unchecked


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(DivergenceWarning) as caught:
        yield
    (message,) = [str(w.message) for w in caught if issubclass(w.category, OnwardWarning)]
    assert re.search(f"{pattern}.*onward check ", message), message


@pytest.mark.parametrize(("step", "confirmed"), [(3, 3), (7, 3), (9, 1)])
@pytest.mark.parametrize("settings", [{}, {"grad_clip_max_norm": 1, "num_workers": 1}])
def test_redone_steps_are_confirmed(tmp_path, step, confirmed, settings):
    build = partial(
        dict, data=toy.Noisy(), loss_fn=lambda m, b: squared_error(m, b[0]), validation=None
    )
    with pytest.raises(toy.Crash):
        job(tmp_path, build, toy.At(step, toy.crash), **settings).fit()
    job(tmp_path, build, **settings).fit()
    assert findings(tmp_path) == (confirmed, None, "")


def with_a_counter(change):
    def build():
        calls = itertools.count()
        return {
            "loss_fn": lambda m, x: change(squared_error(m, x), next(calls)),
            "validation": None,
        }

    return build


def with_a_forgotten_scheduler():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)

    class Stepping(Callback):
        def on_step_end(self, run):
            scheduler.step()

    return {"model": model, "optimizer": optimizer, "callbacks": [Stepping()]}


@pytest.mark.parametrize(
    ("build", "step", "cause"),
    [
        (with_a_counter(lambda loss, n: loss * (1 + n)), 5, "loss differs.*isn't saved"),
        (with_a_counter(lambda loss, n: loss * (1 + (n == 5))), 6, "loss differs.*isn't saved"),
        (with_a_counter(lambda loss, n: loss.double() + n * 1e-12), 5, "last digits"),
        (with_a_counter(lambda loss, n: loss + n * (loss - loss.detach())), 5, "gradient's norm"),
        (with_a_forgotten_scheduler, 7, "rate was 0.001 and is now 0.01.*scheduler"),
    ],
)
def test_state_that_cannot_be_found_gives_one_warning(tmp_path, build, step, cause):
    interrupt(tmp_path, build, grad_clip_max_norm=99)
    with one_warning(f"at step {step} .*{cause}"):
        job(tmp_path, build, grad_clip_max_norm=99).fit()
    assert findings(tmp_path) == (step - 5, step, "")


class Examples:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index]


class Stream(torch.utils.data.IterableDataset):
    place = 0

    def __init__(self, x):
        self.x = x

    def __iter__(self):
        while True:
            self.place += 1
            yield self.x[self.place % len(self.x)]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Early(Callback):
    def on_batch_start(self, run):
        pass


@pytest.mark.parametrize("how", [*INTERRUPTIONS, "finished"])
@pytest.mark.parametrize(
    ("kind", "callbacks", "settings"),
    [
        (torch.clone, [], {}),
        (Examples, [], {}),
        (Examples, [Early()], {}),
        (Examples, [], {"num_workers": 1}),
        (Stream, [], {}),
    ],
)
def test_changed_data_is_noticed_after_any_stop(tmp_path, how, kind, callbacks, settings):
    def build(shift):
        return {"data": kind(torch.randn(30, 4) + shift), "callbacks": callbacks}

    if how == "finished":
        job(tmp_path, partial(build, 0), max_steps=5, **settings).fit()
    else:
        interrupt(tmp_path, partial(build, 0), how, **settings)
    first = support.checkpoint_steps(tmp_path)[-1] + 1
    with one_warning(f"at step {first} .*data has changed"):
        job(tmp_path, partial(build, 1e-3), **settings).fit()


@pytest.mark.parametrize("change", [{"weight": 2.0}, {"target": 1.0}, {"last_point": 0.5}, {}])
def test_a_changed_physics_problem_is_noticed(tmp_path, change):
    def fit(steps, last_point=1.0, **options):
        setup(conf := TrainingConf(max_steps=steps, grad_agg_freq=2, device="cpu"))
        points = np.array([*np.zeros(99), last_point])
        problem = Problem({"data": Constraint(None, points, **options)}, conf, formats=())
        model = nn.Linear(1, 1)
        problem.trainer(
            TrainState(model, torch.optim.SGD(model.parameters())), run_dir=tmp_path
        ).fit()

    fit(2)
    with one_warning("physics problem") if change else contextlib.nullcontext():
        fit(4, **change)
    assert findings(tmp_path)[1] == (3 if change else None)


@pytest.mark.parametrize("hook", ["on_batch_start", "on_validation_end"])
@pytest.mark.parametrize("how", INTERRUPTIONS)
def test_a_curriculum_is_no_change_of_data(tmp_path, how, hook):
    def build():
        data = Examples(x := torch.randn(30, 4))

        def harden(self, run, *_):
            data.x = x * (1 + run.step)

        class Curriculum(Callback):
            def on_checkpoint_save(self, run, checkpoint):
                checkpoint.update({"x": data.x} if hook == "on_validation_end" else {})

            def on_checkpoint_load(self, run, checkpoint):
                vars(data).update(checkpoint)

        setattr(Curriculum, hook, harden)
        return {"data": data, "callbacks": [Curriculum()]}

    expected = job(None, build).fit().metrics
    interrupt(tmp_path, build, how)
    assert job(tmp_path, build).fit().metrics == expected


def test_an_example_that_fails_in_the_next_step_does_not_cost_the_save(tmp_path):
    class Failing(Examples):
        def __getitem__(self, index):
            return self.x[index] / (1 / int(index != 17))

    def build():
        return {"data": Data(Failing(torch.randn(30, 4)), shuffle=False)}

    job(tmp_path, build, max_steps=4).fit()
    with pytest.raises(ZeroDivisionError):
        job(tmp_path, build).fit()
    assert support.checkpoint_steps(tmp_path) == [4]


def with_rate(lr):
    model = nn.Linear(4, 4)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr)}


def test_another_rate_raises_no_false_alarm_nor_does_going_back(tmp_path):
    interrupt(tmp_path, partial(with_rate, 0.1))
    with pytest.warns(OnwardWarning, match="Applied") as caught:
        interrupt(tmp_path, partial(with_rate, 0.2))
    assert DivergenceWarning not in {warning.category for warning in caught}
    assert findings(tmp_path) == (0, None, "the job was changed")
    interrupt(tmp_path, partial(with_rate, 0.1))
    job(tmp_path, partial(with_rate, 0.1)).fit()
    assert findings(tmp_path) == (3, None, "")


def test_another_rate_before_the_first_checkpoint_raises_none(tmp_path):
    interrupt(tmp_path, partial(with_rate, 0.1), save_network_freq=99)
    job(tmp_path, partial(with_rate, 0.2), save_network_freq=99).fit()
    assert findings(tmp_path) == (0, None, "the job was changed")


def test_a_schedule_of_ones_own_may_follow_the_length(tmp_path):
    class Linear(Callback):
        def on_batch_start(self, run):
            run.state.optimizer.param_groups[0]["lr"] = 0.1 * (1 - run.step / run.max_steps)

    interrupt(tmp_path, partial(dict, callbacks=[Linear()]))
    job(tmp_path, partial(dict, callbacks=[Linear()]), max_steps=20).fit()
    assert findings(tmp_path) == (0, None, "the learning rate changed with the run's length")


@pytest.mark.parametrize(("shift", "diverged_at"), [(1e-7, None), (0.1, 5)])
def test_on_other_ranks_only_more_than_rounding_in_the_data_counts(tmp_path, shift, diverged_at):
    def build(shift):
        return {"data": torch.randn(30, 4) + shift}

    ranks.results(2, lambda rank: interrupt(tmp_path, partial(build, 0), grad_agg_freq=2))
    with one_warning("data has changed") if diverged_at else contextlib.nullcontext():
        job(tmp_path, partial(build, shift), grad_agg_freq=2).fit()
    assert findings(tmp_path) == (0, diverged_at, "the number of ranks was 2 and is now 1")


def test_several_ranks_confirm_their_steps(tmp_path):
    ranks.results(2, lambda rank: interrupt(tmp_path, dict))
    ranks.results(2, lambda rank: job(tmp_path, dict).fit())
    assert findings(tmp_path) == (3, None, "")


@pytest.mark.parametrize("damage", ["gone", "torn", "zeros", "garbage"])
def test_a_damaged_trace_only_confirms_less(tmp_path, damage):
    interrupt(tmp_path, dict)
    whole = (trace := tmp_path / "trace.bin").read_bytes()
    trace.unlink()
    if damage != "gone":
        kept = whole[: -len(whole) // 7 * 3 // 2]
        trace.write_bytes(kept + {"torn": b"", "zeros": bytes(999), "garbage": b"x" * 999}[damage])
    job(tmp_path, dict).fit()
    assert findings(tmp_path)[:2] == (0 if damage == "gone" else 1, None)


def test_a_run_of_format_1_has_no_trace_and_gets_one(tmp_path):
    from checkpoint.test_formats import FIXTURES, fit

    run_dir = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run")
    with pytest.raises(toy.Crash):
        fit(run_dir, toy.At(6, toy.crash))
    fit(run_dir)
    assert findings(run_dir) == (1, None, "")


def test_the_trace_is_on_disk_within_a_second_of_a_step(tmp_path, monkeypatch):
    clock, sizes = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def look(run):
        sizes.append((tmp_path / "trace.bin").stat().st_size)
        clock[0] += 1

    callbacks = [toy.At(step, look) for step in (301, 302, 303)]
    toy.dial(
        torch.ones(1), max_steps=310, options={"run_dir": tmp_path, "callbacks": callbacks}
    ).fit()
    assert sizes[1:] == [302 * 32, 303 * 32]


class Scaled(Examples):
    level = 0

    def __init__(self, x):
        super().__init__(x)
        self.options, self.inner = {"level": 0}, SimpleNamespace(level=0)

    def __getitem__(self, index):
        return self.x[index] * (1 + self.level + self.options["level"] + self.inner.level)


SETTERS = {
    "an attribute": lambda data, level: setattr(data, "level", level),
    "an item": lambda data, level: data.options.update(level=level),
    "a namespace": lambda data, level: setattr(data.inner, "level", level),
}


def with_a_curriculum(level_at, hooks=("on_batch_start",), setter="an attribute", shift=0):
    data = Scaled(torch.randn(30, 4) + shift)

    def hook(self, run):
        if (level := level_at(run.step)) is not None:
            SETTERS[setter](data, level)

    curriculum = type("Curriculum", (Callback,), dict.fromkeys(hooks, hook))()
    return {"data": torch.utils.data.Subset(data, range(30)), "callbacks": [curriculum]}


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.parametrize(
    ("level_at", "hooks"),
    [
        (lambda step: 1 - step % 2, ["on_batch_start"]),
        (lambda step: step, ["on_fit_start", "on_batch_start"]),
        (lambda step: step % 2, ["on_fit_start", "on_batch_start"]),
    ],
)
def test_a_callback_may_set_the_value_that_the_dataset_has(tmp_path, level_at, hooks, setter):
    assert_resumes_exactly(tmp_path, partial(with_a_curriculum, level_at, hooks, setter))
    assert "__setattr__" not in vars(Scaled)


def test_a_new_setting_at_the_address_of_a_built_one_is_not_taken_for_it(tmp_path):
    def build():
        data = Scaled(torch.randn(30, 4))
        data.level = torch.tensor(0)
        address = id(data.level)

        class Curriculum(Callback):
            def on_batch_start(self, run):
                level = torch.tensor(1 - run.step % 2)
                del data.level
                candidates = [level.detach() for _ in range(1000)]
                data.level = next((it for it in candidates if id(it) == address), level)

        return {"data": data, "callbacks": [Curriculum()]}

    assert_resumes_exactly(tmp_path, build)


@pytest.mark.parametrize(
    ("level_at", "hooks", "shift"),
    [
        (lambda step: 0, ["on_batch_start"], 1e-3),
        (lambda step: step // 5, ["on_fit_start", "on_batch_start"], 1e-3),
        (lambda step: 1 if step == 3 else None, ["on_batch_start"], 0),  # It is lost.
    ],
)
def test_a_curriculum_hides_no_other_change(tmp_path, level_at, hooks, shift):
    interrupt(tmp_path, partial(with_a_curriculum, level_at, hooks), "signal in a step")
    with one_warning("at step 8 .*data has changed"):
        job(tmp_path, partial(with_a_curriculum, level_at, hooks, shift=shift)).fit()


def test_the_order_of_a_batchs_keys_is_no_change_but_their_values_are(tmp_path):
    def build(**factors):
        data = [{key: x * factors[key] for key in factors} for x in torch.randn(30, 4)]
        return {"data": data, "validation": None, "loss_fn": lambda m, b: squared_error(m, b["a"])}

    job(tmp_path, partial(build, a=1, b=2), max_steps=2).fit()
    job(tmp_path, partial(build, b=2, a=1), max_steps=4).fit()
    with one_warning("data has changed"):
        job(tmp_path, partial(build, a=2, b=1)).fit()


@pytest.mark.parametrize(
    "end", [{"max_steps": 3}, {"options": {"callbacks": [toy.At(3, Run.stop)]}}]
)
def test_a_folder_makes_a_finished_fit_read_no_more_of_a_stream_without_state(tmp_path, end):
    def left_after(run_dir):
        source = iter(torch.arange(99.0))

        class Shared(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (example for example in source)

        options = {"run_dir": run_dir, **end.get("options", {})}
        toy.dial(Shared(), batch_size=2, **end | {"options": options}).fit()
        return next(source).item()

    # One step beyond the last tells whether that ends the epoch.
    assert left_after(tmp_path) == left_after(None) == 8
