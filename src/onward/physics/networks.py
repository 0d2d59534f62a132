"""Networks for fields, and features of their inputs. All map [N, inputs] to [N, outputs]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onward.errors import InputError
from onward.physics import checks

MAX_WIDTH, MAX_DEPTH = 100_000, 1000
Activation = Callable[[Tensor], Tensor]


class PeriodicFeatures(nn.Module):
    """Sines and cosines of the points, which make a network periodic in all its derivatives.

    Pass it as a network's `inputs`.

    Args:
        periods: one for each column of the points. A column with None is passed on as it is.
        harmonics: how many multiples of the base frequency a periodic column becomes.
    """

    def __init__(self, periods: Sequence[float | None], harmonics: int = 1) -> None:
        super().__init__()
        if not isinstance(periods, Sequence) or not periods or 0 in periods:
            raise InputError(f"periods is a list such as [2.0, None], without 0, not {periods!r}.")
        # Not a buffer, which .double() would widen only after float32 had rounded it.
        self.periods = [None if p is None else checks.non_negative(p, "A period") for p in periods]
        self.harmonics = checks.whole(harmonics, "harmonics", most=MAX_WIDTH)
        self.size = sum(1 if period is None else 2 * harmonics for period in periods)

    def forward(self, x: Tensor) -> Tensor:
        """The features of the points `x`, as [N, size]."""
        if x.shape[-1] != len(self.periods):
            raise InputError(f"There are {len(self.periods)} periods, for {x.shape[-1]} columns.")
        turns = 2 * math.pi * torch.arange(1, self.harmonics + 1, dtype=x.dtype, device=x.device)
        parts = [
            column if period is None else sines_and_cosines(column * (turns / period))
            for column, period in zip(x.split(1, dim=-1), self.periods, strict=True)
        ]
        return torch.cat(parts, dim=-1)


class FourierFeatures(nn.Module):
    """Sines and cosines at random frequencies, with which a network learns fast oscillations.

    Pass it as a network's `inputs`.

    Args:
        inputs: the number of columns of the points, or other features of them.
        count: the number of frequencies. There are twice as many features.
        scale: their standard deviation in radians for each unit; one, or one for each column.
    """

    frequencies: Tensor

    def __init__(self, inputs: int | nn.Module, count: int, scale: Any = 1.0) -> None:
        super().__init__()
        self.features, columns = _features(inputs)
        scales = checks.finite_tensor(scale, "scale").reshape(-1, 1)
        if len(scales) not in (1, columns):
            raise InputError(f"Give one scale, or one for each of the {columns} columns: {scale}.")
        drawn = torch.randn(columns, checks.whole(count, "count", most=MAX_WIDTH))
        self.register_buffer("frequencies", drawn * scales.to(drawn))
        self.size = 2 * count

    def forward(self, x: Tensor) -> Tensor:
        """The features of the points `x`, as [N, size]."""
        return sines_and_cosines(self.features(x) @ self.frequencies)


def sines_and_cosines(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class MLP(nn.Module):
    """A dense network of `depth` hidden layers of `width` units, with Glorot's initial weights.

    Args:
        inputs: the number of columns of the points, or features such as `FourierFeatures`.
        outputs: the number of columns of the result.
        activation: must be as smooth as the equation needs, which ReLU isn't.
    """

    def __init__(
        self,
        inputs: int | nn.Module,
        outputs: int,
        width: int = 32,
        depth: int = 4,
        activation: Activation = torch.tanh,
    ) -> None:
        super().__init__()
        self.features, size = _features(inputs)
        _check_sizes(outputs, width, activation, depth=depth)
        self.activation = activation
        self.hidden = nn.ModuleList(nn.Linear(width if n else size, width) for n in range(depth))
        self.last = nn.Linear(width, outputs)
        _glorot(self.hidden, self.last)

    def forward(self, x: Tensor) -> Tensor:
        """The field at the points `x`, as [N, outputs]."""
        x = self.features(x)
        for layer in self.hidden:
            x = self.activation(layer(x))
        u: Tensor = self.last(x)
        return u


class PirateNet(nn.Module):
    """Gated residual blocks that start as the identity, so that the network starts shallow and
    deepens as it trains (Wang, Li, Chen, Perdikaris, arXiv:2402.00326).

    Args:
        inputs: features of the points, usually FourierFeatures. At first the network is linear in
            them, and they are all that passes from block to block.
        outputs: the number of columns of the result.
        width: the number of units in a hidden layer.
        blocks: the number of blocks, each of three layers.
    """

    def __init__(
        self,
        inputs: int | nn.Module,
        outputs: int,
        width: int = 64,
        blocks: int = 3,
        activation: Activation = torch.tanh,
    ) -> None:
        super().__init__()
        self.features, size = _features(inputs)
        _check_sizes(outputs, width, activation, blocks=blocks)
        self.activation = activation
        self.gates = nn.ModuleList([nn.Linear(size, width), nn.Linear(size, width)])
        self.blocks = nn.ModuleList(_PirateBlock(size, width, activation) for _ in range(blocks))
        self.last = nn.Linear(size, outputs, bias=False)
        _glorot(self.gates, self.blocks, self.last)

    def forward(self, x: Tensor) -> Tensor:
        """The field at the points `x`, as [N, outputs]."""
        u: Tensor = self.last(self._before_last(x))
        return u

    @torch.no_grad()
    def start_from(self, points: Any, values: Any) -> None:
        """Fit the last layer by least squares, so that the network gives `values` at `points`.

        The usual choice is the initial condition, repeated at all times.
        """
        x = checks.for_model(checks.rows(points, "points").double(), self)
        wanted = checks.rows(values, "values").double()
        if wanted.shape != (len(x), self.last.out_features):
            raise InputError(
                f"values must be [{len(x)}, {self.last.out_features}], not {[*wanted.shape]}."
            )
        # Directions that the features hardly have would get huge weights, and wreck the training.
        basis = self._before_last(x).double().cpu()
        self.last.weight.copy_((torch.linalg.pinv(basis, rtol=1e-4) @ wanted).T)

    def _before_last(self, x: Tensor) -> Tensor:
        features: Tensor = self.features(x)
        u, v = (self.activation(gate(features)) for gate in self.gates)
        for block in self.blocks:
            features = block(features, u, v)
        return features


class _PirateBlock(nn.Module):
    def __init__(self, size: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gated = nn.ModuleList([nn.Linear(size, width), nn.Linear(width, width)])
        self.last = nn.Linear(width, size)
        self.share = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        z = x
        for layer in self.gated:
            z = v + self.activation(layer(z)) * (u - v)
        mixed: Tensor = x + self.share * (self.activation(self.last(z)) - x)
        return mixed


def _features(inputs: int | nn.Module) -> tuple[nn.Module, int]:
    if not isinstance(inputs, nn.Module):
        return nn.Identity(), checks.whole(inputs, "inputs", most=MAX_WIDTH)
    if not isinstance(size := getattr(inputs, "size", None), int):
        raise InputError("Features of your own need an attribute `size`, their number of columns.")
    return inputs, size


def _check_sizes(outputs: int, width: int, activation: Activation, **layers: int) -> None:
    checks.whole(outputs, "outputs", most=MAX_WIDTH)
    checks.whole(width, "width", most=MAX_WIDTH)
    for name, count in layers.items():
        checks.whole(count, name, most=MAX_DEPTH)
    if isinstance(activation, type) or not callable(activation):
        raise InputError(f"activation is a function such as torch.tanh, not {activation!r}.")


def _glorot(*parts: nn.Module) -> None:
    for layer in (module for part in parts for module in part.modules()):
        if isinstance(layer, nn.Linear):
            nn.init.xavier_normal_(layer.weight)
