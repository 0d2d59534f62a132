"""Whole-gradient operations that treat plain, sparse and sharded tensors alike."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onward.distributed import is_sharded, local
from onward.scalars import Scalar

_SMALL = 2**14
_run_engine = getattr(torch.autograd.graph, "_engine_run_backward", None)


def backward(loss: torch.Tensor, inputs: list[torch.Tensor] | None) -> None:
    """`loss.backward(inputs=inputs)`. Checking its arguments takes a fifteenth of a small model's
    step, so a plain scalar goes straight to the engine, as it would in the end."""
    if inputs is not None or _run_engine is None or torch.overrides.has_torch_function_unary(loss):
        loss.backward(inputs=inputs)
    else:
        seed = (torch.ones_like(loss),)
        _run_engine((loss,), seed, False, False, (), allow_unreachable=True, accumulate_grad=True)


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def norm(gradients: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The 2-norm of the whole gradient, the same on every rank."""
    plain = [_values(gradient) for gradient in gradients if not is_sharded(gradient)]
    total = torch.nn.utils.get_total_norm(plain) if plain else torch.zeros((), device=device)
    if len(plain) == len(gradients):
        return total
    of_shards: Any = torch.nn.utils.get_total_norm([g for g in gradients if is_sharded(g)])
    whole: torch.Tensor = of_shards.full_tensor()
    return torch.hypot(whole, total.to(whole))


def multiply(gradients: Sequence[torch.Tensor], factor: Scalar) -> None:
    if gradients and (isinstance(factor, torch.Tensor) or factor != 1):
        parts = [g._values() if g.is_sparse else local(g) for g in gradients]
        if isinstance(factor, torch.Tensor) and parts[0].dtype == torch.float32:
            factor = factor.float()  # or a GPU runs one kernel for each tensor
        torch._foreach_mul_(parts, factor)


class FiniteCheck:
    """Whether plain gradients are all finite, at about a tenth of the cost of their norm."""

    def __init__(self) -> None:
        self._found = torch.zeros(1, dtype=torch.float32, device="cpu")
        self._one = torch.ones(1, dtype=torch.float32, device="cpu")

    def holds(self, gradients: Sequence[torch.Tensor]) -> bool:
        # One fused call wins on small tensors. It also writes them, so a sum wins on large ones.
        small = []
        for gradient in gradients:
            if gradient.numel() <= _SMALL:
                small.append(gradient)
            elif not math.isfinite(abs(gradient.sum().item())):
                return _exactly_finite(gradients)  # The sum alone may have overflowed.
        try:
            torch._amp_foreach_non_finite_check_and_unscale_(small, self._found, self._one)
        except RuntimeError:  # It takes dense real tensors on the CPU only.
            return _exactly_finite(small)
        if self._found.item():
            self._found.zero_()
            return False
        return True


def _exactly_finite(gradients: Sequence[torch.Tensor]) -> bool:
    return all(_values(gradient).isfinite().all() for gradient in gradients)


def gate(loss: torch.Tensor, keep: torch.Tensor) -> None:
    """Let the backward pass of `loss` reach the parameters only if `keep` holds.

    Multiplying the loss by 0 wouldn't do, since 0 × NaN is NaN. Nor would leaving the pass out,
    when `keep` is on a GPU or other ranks count on this one's pass.
    """
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        children = [child for child, _ in node.next_functions]
        if to_leaves := {i for i, child in enumerate(children) if hasattr(child, "variable")}:
            node.register_hook(partial(_gated, keep, to_leaves))
        pending += children


def _gated(keep: torch.Tensor, which: set[int], gradients: Any, _: Any) -> tuple[Any, ...]:
    return tuple(
        torch.where(keep, g, 0) if i in which and g is not None and not g.is_sparse else g
        for i, g in enumerate(gradients)
    )
