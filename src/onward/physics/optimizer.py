"""Adam and then L-BFGS, as one optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward.physics import checks

# Wolfe's conditions with the usual constants, and how often a line search may try.
_DECREASE, _FLATTENING, _TRIALS = 1e-4, 0.9, 25
MAX_HISTORY = 10_000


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
        adam: Adam's own arguments, such as `lr`. L-BFGS finds its step lengths by line search.
    """

    def __init__(
        self, params: Any, *, adam_steps: int, iterations: int = 20, history: int = 100, **adam: Any
    ) -> None:
        super().__init__(params, **adam)
        settings = {
            "adam_steps": checks.whole(adam_steps, "adam_steps", 0),
            "iterations": checks.whole(iterations, "iterations"),
            "history": checks.whole(history, "history", most=MAX_HISTORY),
        }
        self.param_groups[0].update(settings)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        settings = self.param_groups[0]
        shared = self.state["shared"]  # type: ignore[index]
        if shared.get("steps", 0) < settings["adam_steps"]:
            loss = super().step(closure)
        else:
            loss = self._lbfgs(closure, shared, settings["iterations"], settings["history"])
        shared["steps"] = shared.get("steps", 0) + 1
        return loss

    def _lbfgs(
        self, closure: Callable[[], Any], shared: dict[str, Any], iterations: int, history: int
    ) -> float:
        weights = [w for group in self.param_groups for w in group["params"] if w.requires_grad]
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
        memory = _Memory(shared, history, here.position)
        for _ in range(iterations):
            there = _line_search(visit, here, memory.direction(here.gradient))
            if there is None:  # Rounding hides any descent, or the curvature is out of date.
                memory.forget()
                break
            memory.add(there.position - here.position, there.gradient - here.gradient)
            here = there
        move(here.position)
        return first.loss


class _Memory:
    """The latest moves s and changes of gradient y, kept in `state`.

    It applies them in matrix form (Byrd, Nocedal, Schnabel, 1994). The usual two loops would cost
    thousands of tiny tensor operations for a long history.
    """

    def __init__(self, state: dict[str, Any], size: int, like: Tensor) -> None:
        self._state, self._size = state, size
        if "s" not in state or state["s"].shape != (size, len(like)):
            s = like.new_zeros(size, len(like))
            state.update(s=s, y=s.clone(), products=like.new_zeros(size, size), count=0, scale=1.0)
        state.update({key: state[key].to(like) for key in ("s", "y", "products")})

    def forget(self) -> None:
        self._state["count"] = 0

    def add(self, s: Tensor, y: Tensor) -> None:
        state, size, curvature = self._state, self._size, float(s @ y)
        if curvature <= torch.finfo(s.dtype).eps * float(s.norm() * y.norm()):
            return
        # Rows of s and y are reused in a ring. The products sᵢ·yⱼ, for i ≤ j, stay in order of age.
        row = state["count"] % size
        state["s"][row], state["y"][row] = s, y
        if state["count"] >= size:
            state["products"][:-1, :-1] = state["products"][1:, 1:].clone()
        state["count"] += 1
        known, oldest = self._extent()
        state["products"][:known, known - 1] = (state["s"][:known] @ y).roll(-oldest)
        state["scale"] = curvature / float(y.double().square().sum())

    def direction(self, gradient: Tensor) -> Tensor:
        """−H × gradient, where H stands in for the inverse of the Hessian."""
        state, (known, oldest) = self._state, self._extent()
        if not known:
            return -gradient / gradient.abs().sum().clamp(min=1)
        s, y, products = state["s"][:known], state["y"][:known], state["products"][:known, :known]
        solve = torch.linalg.solve_triangular
        alpha = solve(products, (s @ gradient).roll(-oldest)[:, None], upper=True)[:, 0]
        middle = state["scale"] * (gradient - alpha.roll(oldest) @ y)
        rest = products.diagonal() * alpha - (y @ middle).roll(-oldest)
        beta: Tensor = solve(products.T, rest[:, None], upper=False)[:, 0]
        direction: Tensor = -(middle + beta.roll(oldest) @ s)
        return direction

    def _extent(self) -> tuple[int, int]:
        """How many pairs there are, and the row of the oldest."""
        count = self._state["count"]
        return min(count, self._size), count % self._size if count > self._size else 0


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
