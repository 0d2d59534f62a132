"""The weights that are scored and exported, where those aren't the ones that are trained."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from onward.distributed.shards import is_sharded, local
from onward.errors import warn
from onward.state.inventory import State
from onward.torchutil.modules import bare_name, evaluating, reshard
from onward.torchutil.optimizers import by_name, parameters_of


def with_eval_mode(state: State) -> list[Any]:
    """Optimizers that train at one point and are scored at another, as schedule-free ones do."""
    return [
        optimizer
        for optimizer in by_name(state.optimizer).values()
        if callable(getattr(optimizer, "eval", None))
        and callable(getattr(optimizer, "train", None))
    ]


@contextmanager
def scoring(state: State) -> Iterator[None]:
    """The model as validation sees it: in eval mode, without gradients, with its scored weights."""
    with ExitStack() as stack:
        for optimizer in with_eval_mode(state):
            stack.enter_context(_in_eval_mode(optimizer, state))
        if state.average is not None and state.average.validate:
            stack.enter_context(state.average.applied())
        stack.enter_context(evaluating(state.model))
        yield


def eval_weights(state: State) -> dict[str, torch.Tensor]:
    """A copy of the model's parameters that an optimizer's eval mode moves, as they are then."""
    named = [*state.model.named_parameters(remove_duplicate=False)]
    found: dict[str, torch.Tensor] = {}
    for optimizer in with_eval_mode(state):
        with _in_eval_mode(optimizer, state) as trained:
            copies = {
                id(p): p.detach().clone()
                for p, before in zip(parameters_of(optimizer), trained, strict=True)
                if p.requires_grad or _is_moved(p, before, optimizer)
            }
        found |= {
            bare_name(state.model, name): copies[id(p)] for name, p in named if id(p) in copies
        }
    return found


def _is_moved(frozen: torch.Tensor, before: torch.Tensor, optimizer: Any) -> bool:
    """Eval mode also moves a parameter that trained once, and is frozen now."""
    if is_sharded(frozen):  # One rank can't tell for the others.
        return bool(getattr(optimizer, "state", {}).get(frozen))
    return not torch.equal(frozen, before)


@contextmanager
def _in_eval_mode(optimizer: Any, state: State) -> Iterator[list[torch.Tensor]]:
    """The way there and back rounds, so the parameters are put back from a copy, which the block
    gets. Otherwise the number of validations and saves would change the run."""
    kept = [(local(parameter), local(parameter).clone()) for parameter in parameters_of(optimizer)]
    flags, states = _flags(optimizer), getattr(optimizer, "state", {})
    entries = {key: copy.copy(entry) for key, entry in states.items() if isinstance(entry, dict)}

    def switch_back() -> None:
        reshard(state.model)
        optimizer.train()
        for parameter, before in kept:
            parameter.copy_(before)

    try:
        optimizer.eval()
        switched = _flags(optimizer) != flags or not all(torch.equal(*pair) for pair in kept)
    except (KeyError, ZeroDivisionError) as error:  # Some need a step of every parameter first.
        switch_back()
        for key in [key for key, entry in states.items() if isinstance(entry, dict)]:
            del states[key]
        states.update(entries)
        switched = False
        if any(entries.values()):
            warn(
                f"{type(optimizer).__name__}.eval() failed with {error!r}, so the trained weights "
                "are scored and exported. Give it only parameters that get gradients."
            )
    try:
        yield [before for _, before in kept]
    finally:
        if switched:  # Otherwise the user had put it in eval mode, and there it stays.
            switch_back()


def _flags(optimizer: Any) -> list[Any]:
    holders = (vars(optimizer), *optimizer.param_groups)
    return [value for holder in holders for value in holder.values() if isinstance(value, bool)]
