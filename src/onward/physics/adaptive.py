"""Rules by which a constraint's points, and their weights, follow its residual."""

from dataclasses import dataclass

import torch
from torch import Tensor

from onward.physics import checks

MAX_POOL, MAX_SLABS = 1000, 100_000


@dataclass(frozen=True)
class ResidualSampling:
    """Draws more points where the residual is large (RAD: Wu, Zhu, Tan, Kartha, Lu, 2023).

    Pass it as `Constraint(adapt=...)`.

    Args:
        pool: how many candidates the sampler draws for each point that is kept.
        power: a candidate's chance goes with the size of its residual to this power.
        floor: this many times the mean chance is added to each. More spreads them more evenly.
    """

    pool: int = 4
    power: float = 1.0
    floor: float = 1.0

    def __post_init__(self) -> None:
        checks.whole(self.pool, "pool", 2, MAX_POOL)
        checks.non_negative(self.power, "power")
        checks.non_negative(self.floor, "floor")

    def choose(self, squares: Tensor, count: int) -> Tensor:
        """The indices of `count` different candidates, given their squared residuals."""
        tiny = torch.finfo(squares.dtype).tiny
        squares = squares.nan_to_num(0.0)  # Where the model is NaN, the step itself says so.
        sizes = (squares / squares.max().clamp(min=tiny)) ** (self.power / 2)
        chances = (sizes + self.floor * sizes.mean()).clamp(min=tiny**0.5)
        # The winners of a race of exponential clocks. torch.multinomial stops at 2²⁴ candidates.
        finishes = torch.empty_like(chances).exponential_() / chances
        return finishes.argsort(stable=True)[:count]


@dataclass(frozen=True)
class CausalWeights:
    """Lets a time count only as far as earlier times are solved (Wang, Sankaran, Perdikaris, 2022).

    Pass it as `Constraint(causal=...)`.

    Args:
        slabs: into how many equal spans the points' times, their last column, are cut.
        tolerance: a slab weighs exp(−tolerance × the earlier slabs' losses, added up).
    """

    slabs: int = 32
    tolerance: float = 1.0

    def __post_init__(self) -> None:
        checks.whole(self.slabs, "slabs", 2, MAX_SLABS)
        checks.non_negative(self.tolerance, "tolerance")

    def weights(self, times: Tensor, squares: Tensor) -> Tensor:
        """The weight of each point, from the points' times and squared residuals."""
        start, end = float(times.min()), float(times.max())
        edges = torch.linspace(start, end, self.slabs + 1, dtype=times.dtype)[1:-1]
        slab = torch.bucketize(times.contiguous(), edges, right=True)
        counts = slab.bincount(minlength=self.slabs).clamp(min=1)
        losses = slab.bincount(squares, minlength=self.slabs) / counts
        earlier = torch.cat([losses.new_zeros(1), losses[:-1].cumsum(0)])
        return (-self.tolerance * earlier).exp()[slab]
