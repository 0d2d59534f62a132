"""The Gauss–Newton matrix of a Problem: JᵀJ, for the Jacobian J of its weighted residuals."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jacrev, vmap

from onward.errors import InputError
from onward.physics import checks
from onward.physics.interception import Intercepting
from onward.physics.terms import Sample, Term

MAX_COUPLED_RESIDUALS = 256
_ENTRIES_AT_ONCE, _BANDS = 2**21, 4

Weights = Callable[[str], float]
"""An equation's whole factor in the loss."""


def add_gram(matrix: Tensor, jacobian: Tensor) -> None:
    """Add JᵀJ to the lower triangle, which is all that a Cholesky factorisation reads."""
    jacobian, size = jacobian.to(matrix), len(matrix)
    for start, stop in pairwise(size * band // _BANDS for band in range(_BANDS + 1)):
        matrix[start:stop, :stop].addmm_(jacobian[:, start:stop].T, jacobian[:, :stop])


def pointwise_jacobians(
    term: Term, model: nn.Module, parameters: Sequence[Tensor], sample: Sample, weights: Weights
) -> Iterator[Tensor]:
    """Blocks of rows of J. Under vmap, all points' rows cost about as much as a few passes."""
    values = [parameter.detach() for parameter in parameters]
    rows = [checks.for_model(tensor, model) for tensor in sample.rows]

    def at_one_point(values: list[Tensor], *row: Tensor) -> dict[str, Tensor]:
        point = Sample(tuple(tensor[None] for tensor in row), sample.shared)
        # Unlike functional_call, this also reaches a coefficient that the function closes over.
        by_id = dict(zip(map(id, parameters), values, strict=True))
        with _UnderVmap(lambda tensor: by_id.get(id(tensor), tensor)):
            return {name: part.flatten() for name, part in term.predict(model, point).items()}

    # It is by the point too only so that the user's function may differentiate by that.
    of_one = jacrev(at_one_point, argnums=(0, 1))
    of_many = vmap(of_one, in_dims=(None, *[0] * len(rows)), randomness="different")
    importance = torch.ones(len(sample)) if sample.importance is None else sample.importance
    count = max(1, _ENTRIES_AT_ONCE // sum(map(torch.numel, parameters)))
    pieces = zip(*(tensor.split(count) for tensor in (importance, *rows)), strict=True)
    for shares, *piece in pieces:
        try:
            found = of_many(values, *piece)
        except RuntimeError as error:
            raise InputError(
                "Gauss–Newton takes each point's derivatives with torch.func.vmap, which can't run "
                "this function or model. Use torch.where in place of masks and branches, and "
                f"compute what needs NumPy in the target; or train with AdamThenLBFGS.\n{error}"
            ) from error
        for equation, (parts, _) in found.items():
            block = torch.cat([part.reshape(*part.shape[:2], -1) for part in parts], dim=2)
            factors = shares.to(block) * (weights(equation) / (len(sample) * block.shape[1]))
            yield block.mul_(factors.sqrt()[:, None, None]).flatten(0, 1)


def coupled_jacobians(
    term: Term, model: nn.Module, parameters: Sequence[Tensor], sample: Sample, weights: Weights
) -> Iterator[Tensor]:
    """The same for a function that needs all its points at once: a backward pass a row."""
    for equation, prediction in term.predict(model, sample).items():
        if prediction.numel() > MAX_COUPLED_RESIDUALS:
            raise InputError(
                "Its value at one point depends on the other points, so Gauss–Newton would need a "
                f"backward pass for each of its {prediction.numel():,} values. The limit is "
                f"{MAX_COUPLED_RESIDUALS}. Use an IntegralConstraint or CausalWeights if one of "
                "those is meant, or train with AdamThenLBFGS."
            )
        if not prediction.requires_grad:
            continue
        values = prediction.reshape(len(prediction), -1)
        if sample.importance is not None:
            values = values * sample.importance.to(values).sqrt()[:, None]
        rows = (
            torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
            for value in values.flatten() * math.sqrt(weights(equation) / values.numel())
        )
        yield torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


class _UnderVmap(Intercepting):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # torch.func refuses the habit of x.requires_grad_(), even where it would change nothing.
        if func is Tensor.requires_grad_ and args[0].requires_grad and False not in args[1:]:
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)
