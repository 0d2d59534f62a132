"""Everything that an optimizer trains or keeps comes back, by name."""

from collections import deque
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import support
import torch
import toy
from interruptions import assert_resumes_exactly, interrupt, job, squared_error
from torch import nn

from onward.errors import CheckpointError, OnwardWarning


def with_learnt_variances(order=1):
    model = nn.Linear(4, 4)
    first, second = nn.Parameter(torch.zeros(())), nn.Parameter(torch.ones(()))

    def loss_fn(model, x):
        loss = squared_error(model, x) / (first + 2 * second).exp() + first
        return {"loss": loss, "first": first, "second": second}

    optimizer = torch.optim.Adam([*model.parameters(), first, second][::order], lr=0.05)
    return {"model": model, "optimizer": optimizer, "loss_fn": loss_fn}


def test_parameters_outside_the_model(tmp_path):
    assert_resumes_exactly(tmp_path, with_learnt_variances)
    interrupt(tmp_path / "turned", with_learnt_variances)
    job(tmp_path / "turned", partial(with_learnt_variances, -1)).fit()
    support.assert_same_run(tmp_path / "turned", tmp_path / "straight")


def test_a_parameter_that_only_the_optimizer_leads_to(tmp_path):
    def build():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam([*model.parameters(), nn.Parameter(torch.ones(4))])
        held = iter(lambda: optimizer.param_groups[0]["params"][-1], None)
        return {
            "model": model,
            "optimizer": optimizer,
            "loss_fn": lambda m, x: squared_error(m, x * next(held)),
        }

    assert_resumes_exactly(tmp_path, build)


def test_a_group_that_a_callback_adds_from_outside_the_model(tmp_path):
    def build():
        scale = nn.Parameter(torch.ones(4))
        add = toy.At(2, lambda run: run.state.optimizer.add_param_group({"params": [scale]}))
        return {"loss_fn": lambda m, x: squared_error(m, x * scale), "callbacks": [add]}

    assert_resumes_exactly(tmp_path, build)


def in_one_group(kind):
    return lambda layers: {"optimizer": kind([layer.weight for layer in layers.values()])}


def in_a_group_each(layers):
    optimizer = torch.optim.Adam(
        [{"params": m.weight, "lr": 0.01 + n / 99} for n, m in layers.items()]
    )
    rules = [lambda step, n=n: 1 / (1 + n * step) for n in layers]
    return {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rules),
    }


@pytest.mark.parametrize(
    "make",
    [
        in_one_group(torch.optim.Adam),
        in_one_group(partial(torch.optim.LBFGS, lr=0.1, max_iter=2)),
        in_a_group_each,
    ],
    ids=["adam", "lbfgs", "groups"],
)
def test_parameters_that_come_in_another_order(tmp_path, make):
    def build(order):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
        return {"model": model, **make({n: model[n] for n in order})}

    job(tmp_path / "straight", partial(build, (0, 1, 2)), grad_clip_max_norm=0.1).fit()
    interrupt(tmp_path / "run", partial(build, (0, 1, 2)), grad_clip_max_norm=0.1)
    job(tmp_path / "run", partial(build, (2, 0, 1)), grad_clip_max_norm=0.1).fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_other_parameters_of_the_same_shapes_are_refused(tmp_path):
    def build(layer):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        return {"model": model, "optimizer": torch.optim.Adam(model[layer].parameters())}

    interrupt(tmp_path, partial(build, 0))
    with pytest.raises(CheckpointError, match="optimizer no longer has 0.weight"):
        job(tmp_path, partial(build, 1)).fit()


class Unusual(torch.optim.SGD):
    """It keeps what torch's own loading would cast or break, and a counter outside its state."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["basis"] = [torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q]
                state["order"] = {"rows": torch.randperm(4)}
                state.update(kind="signed", recent=deque(maxlen=2), scale=np.ones(1))
            assert state["kind"] == "signed" and state["basis"][0].stride() == (1, 4)
            state["recent"].append(parameter.grad[state["order"]["rows"]])
            state["scale"] *= 0.9
            change = sum(state["recent"]).double() @ state["basis"][0] * state["scale"].item()
            parameter -= 0.1 * change / self.calls


def test_state_of_any_kind(tmp_path):
    def build():
        model = nn.Linear(4, 4)
        return {"model": model, "optimizer": Unusual(model.parameters())}

    assert_resumes_exactly(tmp_path, build)


class Wrapper(torch.optim.Optimizer):
    """As SAM and Lookahead are often written: it shares the groups, and has a state of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, lr=0.05)
        self.param_groups = self.inner.param_groups
        self.by_parameter, self.by_id = {}, {}

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.param_groups[0]["lr"] *= 0.9
        for p in self.param_groups[0]["params"]:
            for holder, key in [
                (self.state[p], "slow"),
                (self.by_parameter, p),
                (self.by_id, id(p)),
            ]:
                p.lerp_(holder.setdefault(key, p.clone()).lerp_(p, 0.5), 0.1)


class Delegating(Wrapper):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


def with_optimizer(kind):
    model = nn.Linear(4, 4)
    return {"model": model, "optimizer": kind(model.parameters())}


@pytest.mark.parametrize("kind", [Wrapper, Delegating])
def test_what_a_wrapper_leaves_out_of_its_state_dict(tmp_path, kind):
    assert_resumes_exactly(tmp_path, partial(with_optimizer, kind))


def test_a_checkpoint_cannot_ask_for_any_class(tmp_path):
    class Asking(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"x": ("$onward", "object", "argparse", "Namespace", {})}

    interrupt(tmp_path, partial(with_optimizer, Asking))
    with pytest.raises(CheckpointError, match="refers to argparse.Namespace"):
        job(tmp_path, partial(with_optimizer, Asking)).fit()


def test_an_eval_mode_that_fails_leaves_the_run_as_it_was(tmp_path):
    def build():
        parts = with_optimizer(pytorch_optimizer.SPlus)
        parts["model"].bias.requires_grad_(False)
        return parts

    with pytest.warns(OnwardWarning, match=r"SPlus.eval\(\) failed"):
        assert_resumes_exactly(tmp_path, build)
    plain = job(None, lambda: build() | {"validation": None})
    plain.fit()
    saved = support.saved_tensors(tmp_path / "straight")
    assert torch.equal(plain.state.model.weight, saved["model.safetensors:weight"])
