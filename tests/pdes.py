"""Small problems, and the gradient that a step of one takes."""

import torch

from onward import TrainingConf, TrainState, VariationalTraining, setup
from onward.physics import MLP, Problem


def trainer(constraints, run_dir=None, *callbacks, optimizer=None, sizes=(2, 1), **settings):
    """`constraints` is a dict, or a function of the model that gives one."""
    kind = VariationalTraining if "test_function" in settings else TrainingConf
    conf = kind(**{"max_steps": 1, "summary_freq": 1, "device": "cpu", **settings})
    setup(conf)
    model = MLP(*sizes, width=5, depth=2).double()
    make = optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=0.0))
    problem = Problem(
        constraints(model) if callable(constraints) else constraints, conf, formats=()
    )
    return problem.trainer(TrainState(model, make(model.parameters())), callbacks, run_dir=run_dir)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def first_step(constraints, **settings):
    """The model, which hasn't moved, its gradient and the logged figures."""
    run = trainer(constraints, **settings)
    metrics, model = run.fit().metrics, run.state.model
    parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return model, flat(parts), metrics


def gradient_of(loss, model):
    return flat(torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True))
