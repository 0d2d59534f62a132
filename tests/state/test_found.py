"""State that the user never declared, against the same run, never interrupted."""

import random
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import ranks
import support
import torch
import torchmetrics
import toy
from interruptions import assert_resumes_exactly, interrupt, job, squared_error, terminate
from torch import nn
from torch.nn.utils import parametrizations, prune

from onward import Callback, Data, TrainState
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.metrics import MeanMetric
from onward.weights import load_weights


class Changing(nn.Module):
    """Adds to its input what `use(self, x)` gives, and lets that change whatever it likes."""

    def __init__(self, prepare, use):
        super().__init__()
        self.use = use
        prepare(self)

    def forward(self, x):
        return x + self.use(self, x.detach())


class Annealer:
    def __init__(self):
        self.calls = 0


def attribute(**values):
    return lambda module: vars(module).update({k: make() for k, make in values.items()})


def buffer(make, persistent=True):
    return lambda module: module.register_buffer("b", make(), persistent=persistent)


def replace(compute):
    def use(module, x):
        module.b = compute(module.b, x)
        return module.b.float().mean()

    return use


def count(holder):
    holder.calls += 1
    return 1 / holder.calls


def register_late(module, x):
    if not hasattr(module, "b"):
        module.register_buffer("b", x.mean(0))
        module.register_buffer("mask", torch.tensor(-torch.inf))
    return module.b


def drop_buffer(module, x):
    module.b = None if count(module) < 0.3 else module.b
    return 0 if module.b is None else module.b


def make_helper(module, x):
    if not module.ready:
        module.ready, module.helper = True, torch.distributions.Normal(0.0, 1.0)
    return module.helper.log_prob(x) * count(module)


def count_in_a_late_object(module, x):
    module.own = module.own or Annealer()
    return count(module.own)


def add_hook(module, x):
    if not module.ready:
        module.ready = True
        module.part.register_forward_hook(lambda part, inputs, output: 2 * output)
    return module.part(x)


def fill_cache(module, x):
    if module.cached_length < len(x):
        module.cached_length, module.dtype, module.device = len(x), x.dtype, x.device
    return torch.finfo(module.dtype).eps * (module.device.type == "cpu")


def make_parts(make):
    def use(module, x):
        if not module.done:
            module.done, module.part = True, make()
        return module.part(x)

    return use


class Phase(Enum):
    FIRST, SECOND = 1, 2


def switch_phase(module, x):
    module.phase = Phase.SECOND if count(module) == 1 / 2 else module.phase
    return module.phase.value


zeros = partial(torch.zeros, 4)
CHANGES = {
    "a number": (attribute(calls=int), lambda m, x: count(m)),
    "a number in an object": (attribute(own=Annealer), lambda m, x: count(m.own)),
    "an object in a list": (attribute(own=lambda: [Annealer()]), lambda m, x: count(m.own[0])),
    "an object made late": (attribute(own=lambda: None), count_in_a_late_object),
    "a module in a list": (
        attribute(own=lambda: [nn.BatchNorm1d(4, affine=False)]),
        lambda m, x: m.own[0](x) * m.own[0].running_mean.clone(),
    ),
    "an enum": (attribute(phase=lambda: Phase.FIRST, calls=int), switch_phase),
    "a namespace": (attribute(own=lambda: SimpleNamespace(calls=0)), lambda m, x: count(m.own)),
    "a list": (attribute(seen=list), lambda m, x: m.seen.append(x.mean()) or sum(m.seen) / 50),
    "a plain tensor": (attribute(b=zeros), lambda m, x: m.b.lerp_(x.mean(0), 0.1)),
    "an array": (attribute(b=lambda: np.zeros(1)), lambda m, x: m.b.__iadd__(0.01).item()),
    "torch's generator": (attribute(g=torch.Generator), lambda m, x: torch.rand(4, generator=m.g)),
    "numpy's generator": (attribute(g=lambda: np.random.default_rng(0)), lambda m, x: m.g.random()),
    "python's generator": (attribute(g=lambda: random.Random(0)), lambda m, x: m.g.random()),
    "not persistent": (buffer(zeros, False), lambda m, x: m.b.lerp_(x.mean(0), 0.1)),
    "none at first": (buffer(lambda: None), replace(lambda b, x: x.mean(0) if b is None else b)),
    "registered late": (attribute(), register_late),
    "growing": (buffer(zeros), replace(lambda b, x: torch.cat([b, x[0]]))),
    "growing, not persistent": (buffer(zeros, False), replace(lambda b, x: torch.cat([b, x[0]]))),
    "another dtype": (buffer(zeros), replace(lambda b, x: b.double() + x.mean() / 9)),
    "expanded late": (buffer(zeros), replace(lambda b, x: (b[0] + x.mean() / 9).expand(4))),
    "expanded from the start": (buffer(lambda: torch.ones(1).expand(4)), lambda m, x: m.b),
    "none at last": (
        lambda m: (buffer(lambda: zeros() + 1)(m), attribute(calls=int)(m)),
        drop_buffer,
    ),
    "a flag for a hook": (
        lambda m: (attribute(ready=bool)(m), m.add_module("part", nn.Tanh())),
        add_hook,
    ),
    "the length of a cache": (attribute(cached_length=int), fill_cache),
    "a flag for a function": (attribute(done=bool), make_parts(lambda: torch.tanh)),
    "a flag for a module": (attribute(done=bool), make_parts(nn.Tanh)),
    "a flag for a lazy object": (attribute(ready=bool, calls=int), make_helper),
}


def in_the_model(part):
    return {"model": nn.Sequential(part, nn.Linear(4, 4))}


def in_the_extras(part):
    return {"extras": {"part": part}, "loss_fn": lambda model, x: squared_error(model, part(x))}


def in_the_loss(part):
    class Loss(nn.Sequential):
        def forward(self, model, x):
            return squared_error(model, self[0](x))

    return {"loss_fn": Loss(part)}


def in_a_closure(part):
    return {"loss_fn": lambda model, x: squared_error(model, part(x))}


@pytest.mark.parametrize("place", [in_the_model, in_the_extras, in_the_loss, in_a_closure])
@pytest.mark.parametrize("change", CHANGES)
def test_what_training_changes(tmp_path, place, change):
    assert_resumes_exactly(tmp_path, lambda: place(Changing(*CHANGES[change])))


def by_a_callback(action, step=2):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4))
        return {"model": model, "callbacks": [toy.At(step, action)]}

    return build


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


def parametrize(run):
    parametrizations.weight_norm(run.state.model[0])


@pytest.mark.parametrize(
    ("action", "name"),
    [
        (parametrize, "0.parametrizations.weight.original0"),
        (lambda run: run.state.model.append(nn.Linear(4, 4)), "3.weight"),
        (
            lambda run: run.state.optimizer.add_param_group({"params": nn.Parameter(zeros())}),
            "unnamed/0",
        ),
        (lambda run: run.state.optimizer.param_groups[0]["params"].pop(), "2.bias"),
    ],
)
def test_parameters_that_a_resume_could_not_build_are_refused_at_the_save(tmp_path, action, name):
    with pytest.raises(InputError, match=f"Step 6 can't be saved.* {name}.*on_fit_start"):
        job(tmp_path, by_a_callback(action, 5)).fit()
    assert support.checkpoint_steps(tmp_path) == [4]


def test_a_callback_may_rebuild_them_in_on_fit_start(tmp_path):
    class Grow(Callback):
        def on_fit_start(self, run):
            if run.step >= 2:
                run.state.model.append(nn.Linear(4, 4))

    def build():
        parts = by_a_callback(lambda run: run.state.model.append(nn.Linear(4, 4)))()
        return parts | {"callbacks": [*parts["callbacks"], Grow()]}

    with pytest.warns(OnwardWarning, match="3.weight.*on_fit_start"):
        assert_resumes_exactly(tmp_path, build)


def test_a_late_module_gets_its_state_back_if_on_fit_start_builds_it(tmp_path):
    def add(run):
        run.state.model.append(Changing(*CHANGES["a plain tensor"]))

    class Rebuild(Callback):
        def on_fit_start(self, run):
            if run.step >= 2:
                add(run)

    def build():
        parts = by_a_callback(add)()
        return parts | {"callbacks": [*parts["callbacks"], Rebuild()]}

    assert_resumes_exactly(tmp_path, build)


def test_a_late_module_that_is_only_a_cache_is_no_reason_to_warn(tmp_path):
    def use(module, x):
        if not hasattr(module, "table"):
            module.table = Changing(buffer(lambda: torch.ones(4), False), None)
        return module.table.b

    assert_resumes_exactly(tmp_path, lambda: in_the_model(Changing(attribute(), use)))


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
