"""Weak forms on a mesh of boxes (Kharazmi, Zhang, Karniadakis: hp-VPINNs)."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from onward.conf import TrainingConf, VariationalTraining
from onward.errors import InputError, warn
from onward.physics import bases, checks
from onward.physics.fields import Fields
from onward.physics.geometry import product
from onward.physics.terms import ONLY, Sample, Term, differentiable
from onward.torchutil import rng

MAX_FUNCTIONS, MAX_NODES = 500, 5000


class WeakConstraint(Term):
    """Asks that ∫ (flux · ∇v + source × v) = 0 on each element, for each test function v.

    The config, a `VariationalTraining`, picks the family of v and the rule of integration.

    Args:
        form: `form(model, x)` returns (flux, source) as [N, d] and [N], or for a system of k
            equations as [N, k, d] and [N, k]. Either may be None. −Δu = f is (∇u, −f).
        edges: for each axis, the rising coordinates at which elements begin and end.
        functions: test functions along each axis of an element.
        points: points of integration along each axis of an element.
        weight: the term's factor in the loss.
    """

    def __init__(
        self,
        form: Callable[[Any, Tensor], tuple[Tensor | None, Tensor | None]],
        *edges: Sequence[float] | Tensor,
        functions: int,
        points: int,
        weight: float = 1.0,
    ) -> None:
        self._form, self.weight = form, checks.non_negative(weight, "weight")
        self._functions = checks.whole(functions, "functions", most=MAX_FUNCTIONS)
        self._points = checks.whole(points, "points", most=MAX_NODES)
        axes = [checks.finite_tensor(axis, "An axis's edges").double() for axis in edges]
        rising = all(a.ndim == 1 and len(a) > 1 and (a.diff() > 0).all() for a in axes)
        if not callable(form) or not axes or not rising:
            raise InputError(
                "A WeakConstraint takes form(model, x) and then, for each axis, two or more rising "
                "edges: WeakConstraint(form, [0, 0.5, 1], [0, 1], functions=5, points=10)."
            )
        for across, what in (
            ([len(axis) - 1 for axis in axes], "The number of points over all elements"),
            ([self._functions] * len(axes), "An element's points times its test functions"),
        ):
            checks.whole(reduce(lambda total, n: total * n * self._points, across, 1), what)
        if self._points <= self._functions:
            warn(
                f"{points} points can't integrate {functions} test functions, so even the exact "
                "solution will have a residual. Take more points than functions."
            )
        self._centers = product([(axis[1:] + axis[:-1]) / 2 for axis in axes])
        self._radii = product([axis.diff() / 2 for axis in axes])
        self.points_per_row = self._points ** len(axes)

    def rows_per_step(self, conf: TrainingConf) -> int:
        return len(self._centers)

    def edition(self, step: int, conf: TrainingConf) -> int:
        return 0 if _variational(conf).use_quadratures else step

    def draw(self, edition: int, seed: int, conf: TrainingConf) -> Sample:
        conf, dim = _variational(conf), self._centers.shape[1]
        rule = bases.gauss_legendre if conf.use_quadratures else bases.monte_carlo
        rng.seed_all(rng.derive(seed, rng.Purpose.LOAD, edition))
        nodes, values, slopes = [], [], []
        for _ in range(dim):
            x, weights = rule(self._points)
            value, slope = bases.tabulate(conf.test_function, self._functions, x)
            nodes.append(torch.tensor(x))
            values.append(torch.tensor(weights[:, None] * value).contiguous())
            slopes.append(torch.tensor(weights[:, None] * slope).contiguous())
        # On a box, test functions and weights are products of those along the axes.
        gradients = [
            reduce(torch.kron, [*values[:axis], slopes[axis], *values[axis + 1 :]])
            for axis in range(dim)
        ]
        tables = product(nodes), reduce(torch.kron, values), torch.stack(gradients, dim=1)
        return Sample((self._centers, self._radii), tables)

    def predict(self, model: nn.Module, sample: Sample) -> dict[str, Tensor]:
        centers, radii, nodes, values, gradients = (
            checks.for_model(tensor, model) for tensor in (*sample.rows, *sample.shared)
        )
        (elements, dim), count = centers.shape, len(nodes)
        x = differentiable((centers[:, None] + radii[:, None] * nodes).flatten(0, 1))
        flux, source = _parts(self._form(model, x), x)
        integrals = []
        if flux is not None:
            stretched = flux.reshape(elements, count, -1, dim) / radii[:, None, None]
            integrals.append(torch.einsum("eqkd,qdv->ekv", stretched, gradients))
        if source is not None:
            by_element = source.reshape(elements, count, -1)
            integrals.append(torch.einsum("eqk,qv->ekv", by_element, values))
        return {ONLY: reduce(torch.add, integrals).flatten(1) * radii.prod(1, keepdim=True)}

    def evaluate(self, model: nn.Module, sample: Sample) -> dict[str, Fields]:
        centers = checks.for_model(sample.rows[0], model)
        residual = self.predict(model, sample)[ONLY]
        return {ONLY: Fields(centers, residual, torch.zeros_like(residual))}


def _variational(conf: TrainingConf) -> VariationalTraining:
    if not isinstance(conf, VariationalTraining):
        raise InputError(
            'A weak form needs VariationalTraining(test_function="legendre", use_quadratures=True) '
            "as its config. In YAML, set those two keys under `training:`."
        )
    return conf


def _parts(result: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The form's flux and source, if they are for the same number of equations."""
    count, dim = x.shape
    if isinstance(result, tuple) and len(result) == 2:
        given = [(p, width) for p, width in zip(result, (dim, 1), strict=True) if p is not None]
        if all(isinstance(part, Tensor) and part.shape[:1] == (count,) for part, _ in given):
            equations = {part.numel() / (count * width) for part, width in given}
            if len(equations) == 1 and equations.pop().is_integer():
                return result
        result = tuple([*part.shape] if isinstance(part, Tensor) else part for part in result)
    raise InputError(
        f"The form must return (flux, source) of the shapes [{count}, {dim}] and [{count}], where "
        f"one may be None, not {result!r:.80}."
    )
