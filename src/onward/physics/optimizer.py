"""Adam and then L-BFGS, as one optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError
from onward.physics import checks
from onward.physics.curvature import Dense, Limited

# Wolfe's conditions with the usual constants, and how often a line search may try.
_DECREASE, _FLATTENING, _TRIALS = 1e-4, 0.9, 25
MAX_HISTORY, MAX_DENSE_PARAMETERS = 10_000, 20_000


@dataclass
class _Point:
    position: Tensor
    loss: float
    gradient: Tensor


class AdamThenLBFGS(torch.optim.Adam):
    """Adam for `adam_steps` steps. Each later step is `iterations` iterations of L-BFGS.

    torch's LBFGS ignores curvature below a fixed 1e-10, which stalls it at the losses that PDEs
    reach, and compares gradients across steps, which is wrong once points or weights change. This
    one has no absolute threshold, and learns curvature within a step only.

    Args:
        history: how many iterations L-BFGS remembers, at two copies of the parameters each.
            None remembers all in a dense matrix, which takes a small network much further.
        adam: Adam's own arguments, such as `lr`. L-BFGS finds its step lengths by line search.
    """

    def __init__(
        self,
        params: Any,
        *,
        adam_steps: int,
        iterations: int = 20,
        history: int | None = 100,
        **adam: Any,
    ) -> None:
        super().__init__(params, **adam)
        if history is not None:
            history = checks.whole(history, "history", most=MAX_HISTORY)
        settings = {
            "adam_steps": checks.whole(adam_steps, "adam_steps", 0),
            "iterations": checks.whole(iterations, "iterations"),
            "history": history,
        }
        self.param_groups[0].update(settings)
        size = sum(weight.numel() for weight in self._trained())
        if history is None and size > MAX_DENSE_PARAMETERS:
            raise InputError(
                "history=None keeps a matrix of the parameters squared, so it takes up to "
                f"{MAX_DENSE_PARAMETERS:,} of them, not {size:,}. Give history a number."
            )

    def _trained(self) -> list[Tensor]:
        return [w for group in self.param_groups for w in group["params"] if w.requires_grad]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        settings = self.param_groups[0]
        state: Any = self.state  # Beside each parameter's entry, it gets two for them all.
        shared = state["shared"]
        if shared.get("steps", 0) < settings["adam_steps"]:
            loss = super().step(closure)
        else:
            loss = self._lbfgs(
                closure, state["curvature"], settings["iterations"], settings["history"]
            )
        shared["steps"] = shared.get("steps", 0) + 1
        return loss

    def _lbfgs(
        self, closure: Callable[[], Any], kept: dict[str, Any], iterations: int, history: int | None
    ) -> float:
        weights = self._trained()
        sizes = [weight.numel() for weight in weights]

        def move(position: Tensor) -> None:
            for weight, part in zip(weights, position.split(sizes), strict=True):
                weight.copy_(part.view_as(weight))

        def visit(position: Tensor) -> _Point:
            move(position)
            with torch.enable_grad():
                loss = torch.as_tensor(closure()).item()
            parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            return _Point(position, loss, torch.cat([part.flatten() for part in parts]))

        first = here = visit(torch.cat([weight.flatten() for weight in weights]))
        like = here.position
        memory = Dense(kept, like) if history is None else Limited(kept, history, like)
        for _ in range(iterations):
            direction = memory.direction(here.gradient)
            there = _line_search(visit, here, direction)
            if there is None:  # Rounding hides any descent, or the curvature is out of date.
                memory.forget()
                break
            s, y = there.position - here.position, there.gradient - here.gradient
            if s @ y > torch.finfo(s.dtype).eps * s.norm() * y.norm():
                # s is a multiple of −H × gradient, which gives sᵀH⁻¹s without inverting H.
                memory.add(s, y, -float(s @ here.gradient * s.norm() / direction.norm()))
            here = there
        move(here.position)
        return first.loss


def _line_search(
    visit: Callable[[Tensor], _Point], start: _Point, direction: Tensor
) -> _Point | None:
    """A point that meets Wolfe's conditions, or failing that a lower one, or else None."""
    slope = float(start.gradient @ direction)
    if not slope < 0:
        return None
    short, long, length, best = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS):
        point = visit(start.position + length * direction)
        rise = point.loss - start.loss
        if rise <= _DECREASE * length * slope:
            if float(point.gradient @ direction) >= _FLATTENING * slope:
                return point
            short, best = length, point
            length = 4 * length if long == math.inf else (short + long) / 2
        else:
            # The lowest point of a parabola, held well inside what is left of the bracket.
            long, guess = length, -slope * length**2 / (2 * (rise - slope * length))
            length = min(max(short + 0.1 * (long - short), guess), (short + long) / 2)
    return best
