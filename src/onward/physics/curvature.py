"""What a quasi-Newton method remembers: H, its stand-in for the inverse of the Hessian.

Both kinds keep everything in a dict that is checkpointed. `direction` is −H × gradient. `add`
learns from a move s that changed the gradient by y, where H had `expected` s·y to be sᵀH⁻¹s.
"""

from typing import Any

import torch
from torch import Tensor


class Limited:
    """The latest moves s and changes of gradient y, kept in `state`.

    It applies them in matrix form (Byrd, Nocedal, Schnabel, 1994). The usual two loops would cost
    thousands of tiny tensor operations for a long history.
    """

    def __init__(self, state: dict[str, Any], size: int, like: Tensor) -> None:
        self._state, self._size = state, size
        if "s" not in state or state["s"].shape != (size, len(like)):
            state.clear()
            s = like.new_zeros(size, len(like))
            state.update(s=s, y=s.clone(), products=like.new_zeros(size, size), count=0, scale=1.0)
        state.update({key: state[key].to(like) for key in ("s", "y", "products")})

    def forget(self) -> None:
        self._state["count"] = 0

    def add(self, s: Tensor, y: Tensor, expected: float) -> None:
        state, size = self._state, self._size
        # Rows of s and y are reused in a ring. The products sᵢ·yⱼ, for i ≤ j, stay in order of age.
        row = state["count"] % size
        state["s"][row], state["y"][row] = s, y
        if state["count"] >= size:
            state["products"][:-1, :-1] = state["products"][1:, 1:].clone()
        state["count"] += 1
        known, oldest = self._extent()
        state["products"][:known, known - 1] = (state["s"][:known] @ y).roll(-oldest)
        state["scale"] = float(s @ y) / float(y.double().square().sum())

    def direction(self, gradient: Tensor) -> Tensor:
        state, (known, oldest) = self._state, self._extent()
        if not known:
            return _downhill(gradient)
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


class Dense:
    """H as a whole matrix, by self-scaled BFGS (Oren and Luenberger; Al-Baali's factor).

    H grows whenever a move finds less curvature than it expected. The loss of a PDE flattens by
    orders of magnitude as it falls, which plain BFGS learns only one direction at a time.
    """

    def __init__(self, state: dict[str, Any], like: Tensor) -> None:
        self._state, size = state, len(like)
        if "inverse" not in state or len(state["inverse"]) != size:
            state.clear()
            state.update(inverse=like.new_zeros(size, size), count=0)
        state["inverse"] = state["inverse"].to(like)

    def forget(self) -> None:
        self._state["count"] = 0

    def add(self, s: Tensor, y: Tensor, expected: float) -> None:
        inverse, curvature = self._state["inverse"], float(s @ y)
        growth = max(1.0, expected / curvature)
        if not self._state["count"]:
            inverse.zero_().fill_diagonal_(curvature / float(y.double().square().sum()))
            growth = 1.0
        self._state["count"] += 1
        # BFGS's update of growth × H, written as s zᵀ + z sᵀ so that it is one pass over H.
        image = growth * (inverse @ y)
        z = (s * (1 + float(y @ image) / curvature) / 2 - image) / curvature
        inverse.addmm_(torch.stack([s, z]).T, torch.stack([z, s]), beta=growth)

    def direction(self, gradient: Tensor) -> Tensor:
        inverse: Tensor = self._state["inverse"]
        return -(inverse @ gradient) if self._state["count"] else _downhill(gradient)


def _downhill(gradient: Tensor) -> Tensor:
    return -gradient / gradient.abs().sum().clamp(min=1)
