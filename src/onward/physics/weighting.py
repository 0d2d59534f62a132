"""Rules that weigh the terms of a loss against each other."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from onward.physics import checks

Weighting = Callable[[Mapping[str, Tensor], Sequence[Tensor]], Mapping[str, float]]
"""From each term's residuals, with their graph, and the trained parameters, to its weight."""


def plain_sum(residuals: Mapping[str, Tensor], parameters: Sequence[Tensor]) -> dict[str, float]:
    """The rule for `Problem(weighting=...)` under which every term weighs 1."""
    return dict.fromkeys(residuals, 1.0)


def ntk_weights(
    residuals: Mapping[str, Tensor], parameters: Sequence[Tensor], probes: int = 64
) -> dict[str, float]:
    """A rule for `Problem(weighting=...)` that balances the terms' neural tangent kernels.

    Term i weighs Σⱼ tr Kⱼ / tr Kᵢ (Wang, Yu, Perdikaris, arXiv:2007.14527), with each trace
    divided by its number of residuals.

    A trace costs `probes` backward passes. It is exact for that many residuals or fewer, and
    otherwise an estimate without bias.
    """
    probes = checks.whole(probes, "probes")
    return _balanced({name: _mean_trace(r, parameters, probes) for name, r in residuals.items()})


def gradient_norm_weights(
    residuals: Mapping[str, Tensor], parameters: Sequence[Tensor]
) -> dict[str, float]:
    """A rule for `Problem(weighting=...)` under which all terms' gradients are equally large.

    Term i weighs Σⱼ ‖∇Lⱼ‖ / ‖∇Lᵢ‖.
    """
    losses = {name: residual.square().mean() for name, residual in residuals.items()}
    return _balanced({k: math.sqrt(_squared_gradient(v, parameters)) for k, v in losses.items()})


def _mean_trace(residual: Tensor, parameters: Sequence[Tensor], probes: int) -> float:
    # tr JJᵀ is the sum of the squares of J's rows. A probe adds up some rows with random signs,
    # so that products of different rows cancel on average. Each row is in one probe.
    flat = residual.flatten()
    signed = flat * (2 * torch.randint(2, flat.shape) - 1).to(flat)
    groups = range(min(probes, len(flat)))
    return sum(_squared_gradient(signed[n::probes].sum(), parameters) for n in groups) / len(flat)


def _squared_gradient(value: Tensor, parameters: Sequence[Tensor]) -> float:
    if not value.requires_grad:
        return 0.0
    parts = torch.autograd.grad(value, parameters, retain_graph=True, allow_unused=True)
    return float(sum(part.double().square().sum() for part in parts if part is not None))


def _balanced(sizes: Mapping[str, float]) -> dict[str, float]:
    """A term that no parameter moves has nothing to balance, and weighs 1."""
    total = sum(sizes.values())
    vanishing = total * torch.finfo(torch.float32).tiny  # A weight beyond this would overflow.
    return {name: 1.0 if size <= vanishing else total / size for name, size in sizes.items()}
