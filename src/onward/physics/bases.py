"""Test functions and rules of integration on the reference element, [-1, 1]."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from numpy.typing import NDArray

from onward.errors import InputError, suggest

Array = NDArray[np.float64]
Table = tuple[Array, Array]
"""Values and derivatives, each as [points, functions]."""


def _differences(count: int, x: Array, kind: str) -> Table:
    """p[k+1] − p[k−1] for k from 1, of polynomials that are scaled to end at 1."""
    series = np.eye(count + 2)
    if kind == "U":  # U[n] = T[n+1]′ / (n + 1), and ends at n + 1.
        series = chebyshev.chebder(np.eye(count + 3))[:, 1:] / np.arange(1, count + 3) ** 2
    series = series[:, 2:] - series[:, :-2]
    if kind == "P":
        basis, slopes = legendre.legvander(x, count + 1), legendre.legder(series)
    else:
        basis, slopes = chebyshev.chebvander(x, count + 1), chebyshev.chebder(series)
    return basis @ series, basis[:, :-1] @ slopes


def _sines(count: int, x: Array) -> Table:
    rates = np.arange(1, count + 1) * np.pi / 2
    angles = np.outer(x + 1, rates)
    return np.sin(angles), rates * np.cos(angles)


def _gaussians(count: int, x: Array) -> Table:
    width, column = 2 / count, x[:, None]
    distance = (column + 1) / width - (np.arange(count) + 0.5)
    bell, window = np.exp(-(distance**2)), 1 - column**2
    return window * bell, -2 * bell * (column + window * distance / width)


_FAMILIES: dict[str, Callable[[int, Array], Table]] = {
    "legendre": partial(_differences, kind="P"),
    "chebyshev_t": partial(_differences, kind="T"),
    "chebyshev_u": partial(_differences, kind="U"),
    "trigonometric": _sines,
    "rbf": _gaussians,
}


def tabulate(family: str, count: int, x: Array) -> Table:
    """The first `count` test functions at `x`. Each is 0 at both ends, so integration by parts
    leaves no boundary term, and has ∫v′² = 1, so no function outweighs the others."""
    if family not in _FAMILIES:
        raise InputError(f"There is no test_function {family!r}. {suggest(family, _FAMILIES)}")
    values, slopes = _FAMILIES[family](count, x)
    norms = _norms(family, count)
    return values / norms, slopes / norms


@cache
def _norms(family: str, count: int) -> Array:
    nodes, weights = gauss_legendre(4 * count + 16)
    norms: Array = np.sqrt(weights @ _FAMILIES[family](count, nodes)[1] ** 2)
    return norms


def gauss_legendre(count: int) -> tuple[Array, Array]:
    """Nodes and weights that are exact up to the degree 2 × count − 1."""
    return legendre.leggauss(count)


def monte_carlo(count: int) -> tuple[Array, Array]:
    """A random node in each of `count` equal parts. That is as free of bias as independent nodes
    are, and far less noisy, which matters because the loss squares the noise."""
    offsets = torch.rand(count, dtype=torch.float64).numpy()
    return 2 * (np.arange(count) + offsets) / count - 1, np.full(count, 2 / count)
