"""Adam and then a second-order method, as one optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError, NonFiniteError
from onward.physics import checks
from onward.physics.curvature import Dense, Limited
from onward.physics.line_search import Landscape, Point

MAX_HISTORY, MAX_DENSE_PARAMETERS = 10_000, 20_000


class _AdamThen(torch.optim.Adam, ABC):
    step_length: float | None = None
    """What the latest step's line searches found. The log shows it in place of Adam's rate."""

    def __init__(self, params: Any, adam_steps: int, adam: dict[str, Any], **settings: Any) -> None:
        super().__init__(params, **adam)
        self.param_groups[0].update(
            adam_steps=checks.whole(adam_steps, "adam_steps", 0), **settings
        )

    @abstractmethod
    def _descend(
        self, landscape: Landscape, here: Point, kept: dict[str, Any]
    ) -> tuple[Point, float]:
        """Where the step ends, and its length. `kept` is checkpointed."""

    def _trained(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _require_few_parameters(self, method: str, instead: str) -> None:
        if (size := sum(map(torch.numel, self._trained()))) > MAX_DENSE_PARAMETERS:
            raise InputError(
                f"{method} keeps a matrix of the parameters squared, so it takes up to "
                f"{MAX_DENSE_PARAMETERS:,} of them, not {size:,}. {instead}"
            )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Take one step. `closure` computes the loss and its gradients, and returns the loss."""
        state: Any = self.state  # Beside each parameter's entry, it gets two for them all.
        shared, self.step_length = state["shared"], None
        if shared.get("steps", 0) < self.param_groups[0]["adam_steps"]:
            loss = super().step(closure)
        else:
            landscape = Landscape(self._trained(), closure)
            start = landscape.start()
            end, self.step_length = self._descend(landscape, start, state["curvature"])
            landscape.move(end.position)
            loss = start.loss
        shared["steps"] = shared.get("steps", 0) + 1
        return loss


class AdamThenLBFGS(_AdamThen):
    """Adam for `adam_steps` steps. Each later step is `iterations` iterations of L-BFGS.

    torch's LBFGS ignores curvature below a fixed 1e-10, which stalls it at the losses that PDEs
    reach, and compares gradients across steps, which is wrong once points or weights change. This
    one has no absolute threshold, and learns curvature within a step only.

    Args:
        params: the parameters to train, as for any optimizer.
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
        if history is not None:
            history = checks.whole(history, "history", most=MAX_HISTORY)
        iterations = checks.whole(iterations, "iterations")
        super().__init__(params, adam_steps, adam, iterations=iterations, history=history)
        if history is None:
            self._require_few_parameters("history=None", "Give history a number.")

    def _descend(
        self, landscape: Landscape, here: Point, kept: dict[str, Any]
    ) -> tuple[Point, float]:
        settings, like, lengths = self.param_groups[0], here.position, []
        history = settings["history"]
        memory = Dense(kept, like) if history is None else Limited(kept, history, like)
        for _ in range(settings["iterations"]):
            direction = memory.direction(here.gradient)
            there, length = landscape.search(here, direction)
            lengths.append(length)
            if there is None:  # Rounding hides any descent, or the curvature is out of date.
                memory.forget()
                break
            s, y = there.position - here.position, there.gradient - here.gradient
            if s @ y > torch.finfo(s.dtype).eps * s.norm() * y.norm():
                # s is a multiple of −H × gradient, which gives sᵀH⁻¹s without inverting H.
                memory.add(s, y, -float(s @ here.gradient * s.norm() / direction.norm()))
            here = there
        return here, fmean(lengths)


class AdamThenGaussNewton(_AdamThen):
    """Adam for `adam_steps` steps, which can usually be none. Each later step is one of
    Gauss–Newton, with a line search. It trains a Problem, whose residuals it needs.

    A step goes along −(G + damping × loss × I)⁻¹ ∇loss / 2, where G = JᵀJ + memory × the last G.

    Args:
        params: the parameters to train, up to `MAX_PARAMETERS` values in all.
        damping: more makes the steps more like gradient descent's, and so safer and slower.
        memory: a step's few points leave many directions free, and a move along those would harm
            the fit everywhere else. Earlier steps' points hold them. Use 0 if the points are fixed.
        adam: Adam's own arguments, such as `lr`.
    """

    MAX_PARAMETERS = MAX_DENSE_PARAMETERS
    """The limit on the number of parameters. It keeps a matrix with the square of that."""
    add_curvature: Callable[[Tensor, list[Tensor]], None] | None = None
    """`Problem.job` sets this. It adds JᵀJ of the step's residuals to a matrix's lower triangle."""

    def __init__(
        self,
        params: Any,
        *,
        adam_steps: int = 0,
        damping: float = 1e-2,
        memory: float = 0.8,
        **adam: Any,
    ) -> None:
        damping = checks.non_negative(damping, "damping")
        memory = checks.non_negative(memory, "memory")
        if memory >= 1:
            raise InputError(f"memory must be below 1, not {memory}.")
        super().__init__(params, adam_steps, adam, damping=damping, memory=memory)
        self._require_few_parameters("Gauss–Newton", "Use a smaller network, or AdamThenLBFGS.")

    def _descend(
        self, landscape: Landscape, here: Point, kept: dict[str, Any]
    ) -> tuple[Point, float]:
        if self.add_curvature is None:
            raise InputError(
                "Gauss–Newton needs residuals, not only a loss. Train with Problem.trainer or "
                "Problem.job, and keep the job's callbacks. For any other loss, use AdamThenLBFGS."
            )
        settings, gradient = self.param_groups[0], here.gradient.double()
        matrix = gradient.new_zeros(len(gradient), len(gradient))
        if "matrix" in kept and kept["matrix"].shape == matrix.shape:
            matrix.add_(kept["matrix"].to(matrix), alpha=settings["memory"])
        self.add_curvature(matrix, self._trained())
        self._require_curvature(matrix, gradient)
        direction = _solve(matrix, settings["damping"] * here.loss, -gradient / 2)
        kept["matrix"] = matrix
        there, length = landscape.search(here, direction.to(here.position))
        return there or here, length

    def _require_curvature(self, matrix: Tensor, gradient: Tensor) -> None:
        """A slope with no curvature would swamp the direction, and stall all else."""
        sizes = [parameter.numel() for parameter in self._trained()]
        pairs = zip(matrix.diagonal().split(sizes), gradient.split(sizes), strict=True)
        if any(slope.any() and not curvature.any() for curvature, slope in pairs):
            raise InputError(
                "A parameter changes the loss in a way that Gauss–Newton can't see. Use it in a "
                "constraint's function, and not in a target, a callback or TorchScript. Or train "
                "with AdamThenLBFGS."
            )


def _solve(matrix: Tensor, damping: float, vector: Tensor) -> Tensor:
    """(matrix + damping × I)⁻¹ vector, with more damping if rounding has made that indefinite."""
    diagonal = matrix.diagonal().clone()
    if not diagonal.isfinite().all():
        raise NonFiniteError("The residuals' derivatives by the parameters are not finite.")
    limits = torch.finfo(matrix.dtype)
    damping = max(damping, limits.eps * float(diagonal.mean()), limits.tiny**0.5)
    while True:
        torch.add(diagonal, damping, out=matrix.diagonal())
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            break
        damping *= 100
    matrix.diagonal().copy_(diagonal)
    half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]
    return solution
