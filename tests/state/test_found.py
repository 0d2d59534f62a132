"""State that the user never declared, against the same run, never interrupted."""

from collections import OrderedDict
from functools import partial

import pytest
import ranks
import support
import torch
import torchmetrics
import toy
from changes import (
    CHANGES,
    Changing,
    buffer,
    by_a_callback,
    in_a_closure,
    in_the_extras,
    in_the_loss,
    in_the_model,
)
from interruptions import assert_resumes_exactly, interrupt, job, squared_error, terminate
from torch import nn
from torch.nn.utils import prune

from onward import Callback, Data, TrainState
from onward.errors import CheckpointError
from onward.metrics import MeanMetric
from onward.weights import load_weights


@pytest.mark.parametrize("place", [in_the_model, in_the_extras, in_the_loss, in_a_closure])
@pytest.mark.parametrize("change", CHANGES)
def test_what_training_changes(tmp_path, place, change):
    assert_resumes_exactly(tmp_path, lambda: place(Changing(*CHANGES[change])))


criterion = None


def loss_in_a_comprehension(model, x):
    return sum(squared_error(model, criterion(part)) for part in x.chunk(2))


class Task:
    def __call__(self, model, x):
        return squared_error(model, criterion(x))


def loss_over_a_table():
    table = OrderedDict(main=criterion)
    return lambda model, x: squared_error(model, table["main"](x))


@pytest.mark.parametrize(
    "make_loss", [lambda: loss_in_a_comprehension, Task, lambda: Task().__call__, loss_over_a_table]
)
def test_a_module_that_the_loss_names(tmp_path, monkeypatch, make_loss):
    def build():
        monkeypatch.setitem(globals(), "criterion", Changing(*CHANGES["a plain tensor"]))
        return {"loss_fn": make_loss()}

    assert_resumes_exactly(tmp_path, build)


def test_a_view_of_a_parameter_goes_on_following_it(tmp_path):
    class Tied(nn.Linear):
        transposed = None

        def forward(self, x):
            if self.transposed is None:
                self.transposed = self.weight.detach().t()[1:]
            return super().forward(x) * self.transposed.mean(0)

    assert_resumes_exactly(tmp_path, lambda: {"model": Tied(4, 4)})


def test_a_new_tensor_at_the_address_of_a_built_one_is_not_taken_for_it(tmp_path):
    """As in the old spectral_norm, the built attribute shares its memory with a parameter."""

    class Doubled(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.doubled = self.weight.data

        def forward(self, x):
            doubled, address = 2 * self.weight.detach(), id(self.doubled)
            del self.doubled
            candidates = [doubled.detach() for _ in range(1000)]
            self.doubled = next((it for it in candidates if id(it) == address), doubled)
            return super().forward(x) + self.doubled.sum()

    assert_resumes_exactly(tmp_path, lambda: {"model": Doubled()})


def prune_twice(run):
    if run.step in (2, 9):
        prune.l1_unstructured(run.state.model[0], "weight", 0.3)


class Every(Callback):
    def __init__(self, action):
        self.on_step_end = action


ACTIONS = {
    "dropout": lambda run: setattr(run.state.model[1], "p", 0.6),
    "freezing": lambda run: run.state.model[0].requires_grad_(False),
    "eval mode": lambda run: run.state.model[1].eval(),
    "pruning": lambda run: prune.random_unstructured(run.state.model[2], "weight", 0.5),
    "clipping": lambda run: setattr(run.conf, "grad_clip_max_norm", 0.01),
    "a cadence": lambda run: setattr(run.conf, "summary_freq", 5),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_what_a_callback_changes(tmp_path, action):
    assert_resumes_exactly(tmp_path, by_a_callback(ACTIONS[action]))


def test_pruning_again_and_for_good(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        prune.l1_unstructured(model[1], "weight", 0.5)
        for_good = toy.At(3, lambda run: prune.remove(model[1], "weight"))
        return {"model": model, "callbacks": [Every(prune_twice), for_good]}

    assert_resumes_exactly(tmp_path, build)


def test_freezing_among_the_extras_and_at_the_first_start_only(tmp_path):
    class FreezeOnce(Callback):
        def on_fit_start(self, run):
            if run.step == 0:
                run.state.model.bias.requires_grad_(False)

    def build():
        model, head = nn.Linear(4, 4), nn.Linear(4, 4)
        return in_the_extras(head) | {
            "model": model,
            "optimizer": torch.optim.Adam([*model.parameters(), *head.parameters()]),
            "callbacks": [FreezeOnce(), toy.At(2, lambda run: head.weight.requires_grad_(False))],
        }

    assert_resumes_exactly(tmp_path, build)


@pytest.mark.parametrize(
    "switch",
    [
        lambda model, on: model[0].requires_grad_(on),
        lambda model, on: model[1].train(on),
        lambda model, on: setattr(model[1], "p", 0.1 * on),
    ],
    ids=["frozen", "eval mode", "dropout"],
)
def test_what_the_start_turns_off_and_a_later_step_turns_on_again(tmp_path, switch):
    class Off(Callback):
        def on_fit_start(self, run):
            switch(run.state.model, False)

    def build():
        parts = by_a_callback(lambda run: switch(run.state.model, True))()
        return parts | {"callbacks": [*parts["callbacks"], Off()]}

    assert_resumes_exactly(tmp_path, build)


def test_a_teacher_in_the_loss_that_a_callback_moves(tmp_path):
    def build():
        teacher = nn.Linear(4, 4).requires_grad_(False)
        follow = Every(lambda run: teacher.weight.data.lerp_(run.state.model.weight.data, 0.1))
        return in_the_loss(teacher) | {"callbacks": [follow]}

    assert_resumes_exactly(tmp_path, build)


def test_what_is_unchanged_costs_nothing_and_can_be_edited(tmp_path):
    class Length(Callback):
        def on_fit_start(self, run):
            run.state.model.length = run.max_steps

    def build(p):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(p))
        model.register_buffer("table", torch.ones(10**6), persistent=False)
        teacher = nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 4))
        return {"model": model, "callbacks": [Length()]} | in_the_loss(teacher)

    job(tmp_path, partial(build, 0.1), max_steps=4).fit()
    assert sum(file.stat().st_size for file in support.checkpoint_path(tmp_path).iterdir()) < 20_000
    trainer = job(tmp_path, partial(build, 0.2), max_steps=8)
    trainer.fit()
    assert (trainer.state.model[1].p, trainer.state.model.length) == (0.2, 8)


def test_a_change_outlasts_a_second_fit_in_the_same_process(tmp_path):
    build = by_a_callback(ACTIONS["dropout"])
    job(tmp_path / "straight", build).fit()
    trainer = job(tmp_path / "run", build, toy.At(3, terminate), toy.At(7, terminate))
    for _ in range(2):
        with pytest.raises(SystemExit):
            trainer.fit()
    job(tmp_path / "run", build).fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_state_that_is_saved_by_hand_has_it_too(tmp_path):
    def build():
        model, scale = Changing(*CHANGES["growing"]), nn.Parameter(torch.ones(()))
        return TrainState(model, torch.optim.SGD([scale])), scale

    (first, scale), (second, restored) = build(), build()
    first.model(torch.ones(1, 4)), scale.data.fill_(3)
    first.save_checkpoint(tmp_path / "saved")
    second.restore_checkpoint(tmp_path / "saved")
    assert (second.model.b.tolist(), restored.item()) == ([0] * 4 + [1] * 4, 3)


@pytest.mark.parametrize("kind", ["persistent", "plain", "onward's"])
def test_a_metric_keeps_each_ranks_state(tmp_path, kind):
    def run(folder, *callbacks):
        total = MeanMetric() if kind == "onward's" else torchmetrics.SumMetric()
        if kind == "persistent":
            total.persistent(True)

        def build():
            def loss_fn(model, x):
                total.update(x[:, 0])
                return squared_error(model, x)

            data = Data(torch.arange(10.0)[:, None].expand(10, 4), shuffle=False)
            return {
                "extras": {"total": total},
                "loss_fn": loss_fn,
                "data": data,
                "validation": None,
            }

        try:
            job(folder, build, *callbacks, max_steps=5, batch_size=1, grad_agg_freq=2).fit()
        except SystemExit:
            return None
        return total.compute()["value"] * 10 if kind == "onward's" else total.compute().item()

    def main(rank):
        for name in ("same", "moved"):
            run(tmp_path / name, toy.At(3, terminate))
        return run(tmp_path / "same")

    assert ranks.results(2, main) == [45, 45]
    assert run(tmp_path / "moved") == 45


@pytest.mark.parametrize("change", ["none at first", "not persistent", "a list"])
def test_each_rank_gets_back_its_own(tmp_path, change):
    def build():
        return in_the_model(Changing(*CHANGES[change]))

    def main(rank):
        job(tmp_path / "straight", build).fit()
        interrupt(tmp_path / "run", build, "signal in a step")
        job(tmp_path / "run", build).fit()

    ranks.results(2, main)
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_buffer_that_the_script_reshapes_is_still_refused(tmp_path):
    def build(size):
        return in_the_model(Changing(buffer(lambda: torch.ones(size)), lambda m, x: m.b.mean()))

    interrupt(tmp_path, partial(build, 2))
    with pytest.raises(CheckpointError, match=r"0.b was saved as float32 \[2\]"):
        job(tmp_path, partial(build, 3)).fit()


def test_loading_a_long_list_of_modules_takes_work_in_proportion(tmp_path):
    class Counted(str):
        comparisons = 0

        def startswith(self, prefix):
            Counted.comparisons += 1
            return super().startswith(prefix)

    class Layer(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[Counted(prefix + "weight")] = self.weight

    def comparisons(layers):
        model = nn.ModuleList(Layer(1, 1, bias=False) for _ in range(layers))
        state = TrainState(model, torch.optim.SGD(model.parameters()))
        weights = {f"{n}.weight": torch.full((1, 1), float(n)) for n in range(layers)}
        torch.save(weights, tmp_path / "weights.pt")
        Counted.comparisons = 0
        load_weights(state.model, tmp_path / "weights.pt")
        assert model[-1].weight == layers - 1
        return Counted.comparisons

    assert 0 < comparisons(1800) <= 3 * comparisons(600)
