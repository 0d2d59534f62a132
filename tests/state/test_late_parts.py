"""Parameters, modules and hooks that a run adds: rebuilt, refused or named, but never just lost."""

import pytest
import support
import torch
from changes import CHANGES, Changing, attribute, buffer, by_a_callback, in_the_model, zeros
from interruptions import assert_resumes_exactly, interrupt, job
from torch import nn
from torch.nn.utils import parametrizations

from onward import Callback
from onward.errors import InputError, OnwardWarning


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


def test_parameters_may_change_at_the_last_step(tmp_path):
    with pytest.warns(OnwardWarning, match="original0.*on_fit_start"):
        job(tmp_path, by_a_callback(parametrize, 12)).fit()
    assert support.checkpoint_steps(tmp_path)[-1] == 12


def halve(module, inputs, output):
    return output / 2


@pytest.mark.parametrize("how", ["signal in a step", "signal in a validation"])
@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda model: model[0].register_forward_hook(halve), "the hook halve on 0"),
        (lambda model: model.__setitem__(1, nn.ReLU()), r"1 \(ReLU\)"),
        (lambda model: setattr(model[0], "squash", torch.tanh), r"0.squash \(tanh\)"),
    ],
    ids=["hook", "module", "function"],
)
def test_a_part_that_a_callback_had_added_is_named(tmp_path, action, named, how):
    build = by_a_callback(lambda run: action(run.state.model))
    interrupt(tmp_path, build, how)
    with pytest.warns(OnwardWarning, match=f"had added {named}.*on_fit_start") as warned:
        job(tmp_path, build).fit()
    assert len(warned) == 1


def test_a_counter_that_guards_a_part_is_named_and_breaks_nothing(tmp_path):
    def use(module, x):
        if module.calls == 0:
            module.norm = nn.LayerNorm(4, elementwise_affine=False)
        module.calls += 1
        return module.norm(x)

    def build():
        return in_the_model(Changing(attribute(calls=int), use))

    with pytest.warns(OnwardWarning, match="0.norm .* The value of 0.calls is lost"):
        assert_resumes_exactly(tmp_path, build)


def test_a_resume_that_takes_no_step_keeps_what_it_has_left_out(tmp_path):
    build = by_a_callback(lambda run: run.state.model[0].register_forward_hook(halve))
    for _ in range(2):
        interrupt(tmp_path, build, "signal in a validation")
    with pytest.warns(OnwardWarning, match="the hook halve"):
        job(tmp_path, build).fit()


def test_restoring_by_hand_does_not_miss_what_on_fit_start_makes(tmp_path):
    class Attach(Callback):
        def on_fit_start(self, run):
            run.state.model.report = print

    job(tmp_path, lambda: {"callbacks": [Attach()]}).fit()
    state = job(None, dict).state
    state.restore_checkpoint(tmp_path)
    assert state.step == 12 and not hasattr(state.model, "report")
