"""Kinds of state that a run may change without declaring it, and the places where it may live."""

import random
from argparse import Namespace
from collections import defaultdict, namedtuple
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import toy
from interruptions import squared_error
from torch import nn
from torch.distributions import Normal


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
        module.ready, module.helper = True, Normal(0.0, 1.0)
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


class Bank:
    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


def remember(module, x):
    module.bank.items = [*module.bank.items[-3:], x.mean(0)]
    return sum(module.bank.items)


Carry = namedtuple("Carry", "hidden calls")


def carry(module, x):
    module.carry = Carry(module.carry.hidden / 2 + x.mean(0), module.carry.calls + 1)
    return module.carry.hidden / module.carry.calls


def count_in(table):
    table["calls"] += 1
    return 1 / table["calls"]


def share_a_table(module):
    table = {"calls": 0}
    module.tables, module.count = {"inner": table}, lambda: count_in(table)


def swap_functions(module, x):
    module.first, module.second = module.second, module.first
    return module.first(x)


def keep_outputs(module, x):
    """Beside real state, it keeps what it has computed, in forms that can and can't be saved."""
    module.posterior, module.device, module.largest = Normal(x, 1.0), x.device, x.max(1)
    module.outputs[id(module.part)] = module.part(x)
    module.warm = module.warm or count(module) < 0.3
    return module.warm * sum(module.outputs.values())


def keep_a_transformed_tensor(module, x):
    return torch.func.vmap(lambda row: setattr(module, "row", row) or row.cos())(x) * count(module)


def behind_a_mask(make):
    def use(module, x):
        if module.mask is None:
            module.mask, module.part = torch.ones(4), make()
        return module.part(x) * module.mask

    return use


def own_an_optimizer(module):
    module.multiplier = nn.Parameter(torch.zeros(()), requires_grad=False)
    module.optimizer = torch.optim.Adam([module.multiplier], lr=0.1)


def raise_the_multiplier(module, x):
    module.multiplier.grad = x.mean()
    module.optimizer.step()
    module.optimizer.param_groups[0]["lr"] *= 0.9
    return module.multiplier.clone()


def fill_a_sparse_table(module, x):
    module.b = (torch.rand(4, 4) < 0.3).add(module.b.to_dense() > 1).float().to_sparse_csr()
    return module.b.values().sum() / 9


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
    "a tensor for a function": (attribute(mask=lambda: None), behind_a_mask(lambda: torch.tanh)),
    "a tensor for a module": (attribute(mask=lambda: None), behind_a_mask(nn.Tanh)),
    "an object with a length": (attribute(bank=Bank), remember),
    "a named tuple": (attribute(carry=lambda: Carry(zeros(), 0)), carry),
    "arguments": (attribute(args=lambda: Namespace(calls=0)), lambda m, x: count(m.args)),
    "a number beside objects": (
        attribute(own=lambda: {"calls": 0, "inner": Annealer(), "function": torch.tanh}),
        lambda m, x: count_in(m.own) * count(m.own["inner"]) * m.own["function"](x),
    ),
    "a table with a default": (
        attribute(own=lambda: defaultdict(lambda: 1)),
        lambda m, x: count_in(m.own),
    ),
    "a table that is shared": (share_a_table, lambda m, x: m.count()),
    "functions": (attribute(first=lambda: torch.sin, second=lambda: torch.cos), swap_functions),
    "beside outputs": (
        lambda m: (
            attribute(outputs=dict, warm=bool, calls=int)(m),
            m.add_module("part", nn.Tanh()),
        ),
        keep_outputs,
    ),
    "beside torch.func": (attribute(calls=int), keep_a_transformed_tensor),
    "an optimizer of its own": (own_an_optimizer, raise_the_multiplier),
    "a sparse buffer": (buffer(lambda: torch.eye(4).to_sparse_csr()), fill_a_sparse_table),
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


def by_a_callback(action, step=2):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4))
        return {"model": model, "callbacks": [toy.At(step, action)]}

    return build
