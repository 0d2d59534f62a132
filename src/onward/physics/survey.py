"""Finding out, before the first step, what a constraint's function does with its points."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.distributed import World
from onward.physics.steps import Steps, naming
from onward.physics.terms import Sample, Term, key_of
from onward.torchutil import rng
from onward.torchutil.modules import Buffers, without_replica_wrapper

_FEWEST_POINTS, _NUDGE = 16, 1e-2


class Survey(Callback):
    """Finds each constraint's equations, and whether its points depend on each other.

    It calls the user's functions a few more times, so it runs only where the answer matters: when a
    step is cut into batches, or if `wanted`.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps, self._is_done = steps, False
        self.wanted = False
        self.keys = {name: [name] for name in steps.terms}
        """For each constraint, what its equations are called in the log."""
        self.coupled = {name for name, term in steps.terms.items() if term.couples_points}
        """The constraints whose value at one point depends on the other points."""

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def on_fit_start(self, run: Run) -> None:
        if self.wanted or run.world_size > 1 or run.conf.grad_agg_freq > 1:
            self.keys, coupled = World.on_host().on_first(partial(self._findings, run))
            self.coupled |= coupled
        self._is_done = True

    def on_validation_start(self, run: Run) -> None:
        if not self._is_done:
            self.on_fit_start(run)

    def _findings(self, run: Run) -> tuple[dict[str, list[str]], set[str]]:
        model, keys, coupled = without_replica_wrapper(run.state.model), {}, set()
        with rng.preserved(run.device), torch.enable_grad(), _nudged(model):
            for name, term in self._steps.terms.items():
                whole = self._steps.whole(name, 0)
                # At random, as the first few of a grid would all lie in one part of it.
                order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
                batch = whole[order[: max(_FEWEST_POINTS, len(whole) // run.conf.grad_agg_freq)]]
                if term.couples_points or _couples(term, model, batch, run.device):
                    coupled.add(name)
                with naming(name):
                    equations = term.predict(model, whole if name in coupled else batch)
                keys[name] = [key_of(name, equation) for equation in equations]
        return keys, coupled


@contextmanager
def _nudged(model: nn.Module) -> Iterator[None]:
    """A network that starts as 0, or at the solution, would hide what is done with its values."""
    kept = [(parameter.detach(), parameter.detach().clone()) for parameter in model.parameters()]
    buffers, noise = Buffers([model]), torch.Generator().manual_seed(0)
    copies = buffers.copies()
    try:
        for parameter, _ in kept:
            parameter += _NUDGE * torch.randn(parameter.shape, generator=noise).to(parameter)
        yield
    finally:
        for parameter, before in kept:
            parameter.copy_(before)
        buffers.put_back(copies)


def _couples(term: Term, model: nn.Module, sample: Sample, device: torch.device) -> bool:
    def values(points: Sample, seed: int = 0) -> Tensor:
        rng.seed_all(seed, device)
        found = term.evaluate(model, points).values()
        parts = (part.detach() for fields in found for part in (fields.prediction, fields.target))
        return torch.cat([part.reshape(len(points), -1) for part in parts], 1).nan_to_num(0, 0, 0)

    places, half = torch.arange(len(sample)), len(sample) // 2
    if not half:
        return False
    try:
        together = values(sample)
        # Each half keeps its places and gets other company. Equal shapes round alike and draw the
        # same noise, so the least change counts, unless a GPU's kernels vary by themselves.
        first, second = sample[places.clamp(max=half - 1)], sample[places.clamp(min=half)]
        replaced = torch.cat([values(first)[:half], values(second)[half:]])
        if _gap(replaced, together) > 8 * _gap(values(sample), together):
            return True
        # It may still go by a point's place, or by their number. Noise would hide that.
        apart = torch.cat([values(sample[:half]), values(sample[half:])])
        rounding = math.sqrt(torch.finfo(together.dtype).eps) * max(1, float(together.abs().max()))
        is_noisy = _gap(values(sample, seed=1), together) > rounding
        return _gap(apart, together) > rounding and not is_noisy
    except Exception:  # It needs the whole step's points. Any other fault shows again with those.
        return True


def _gap(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().max())
