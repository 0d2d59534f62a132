"""Finding out, before the first step, what a constraint's function does with its points."""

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
    """It calls the user's functions a few more times, so it runs only where the answer matters:
    when a step is cut into batches, or if `wanted`."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._is_done = steps, False
        self.wanted = False
        self.keys = {name: [name] for name in steps.terms}
        """Of each constraint's equations."""
        self.coupled = {name for name, term in steps.terms.items() if term.couples_points}
        """The constraints whose value at one point depends on the other points."""

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def on_fit_start(self, run: Run) -> None:
        if self.wanted or run.world_size > 1 or run.conf.grad_agg_freq > 1:
            self.keys, self.coupled = World.on_host().on_first(partial(self._findings, run))
        self._is_done = True

    def on_validation_start(self, run: Run) -> None:
        if not self._is_done:
            self.on_fit_start(run)

    def _findings(self, run: Run) -> tuple[dict[str, list[str]], set[str]]:
        model, keys, coupled = without_replica_wrapper(run.state.model), {}, set()
        with rng.preserved(run.device), torch.enable_grad(), _nudged(model):
            for name, term in self._steps.terms.items():
                whole = self._steps.whole(name, 0)
                batch = whole[: max(_FEWEST_POINTS, len(whole) // run.conf.grad_agg_freq)]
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
    def residuals(points: Sample, seed: int = 0) -> Tensor:
        rng.seed_all(seed, device)
        parts = (fields.residual.detach() for fields in term.evaluate(model, points).values())
        return torch.cat([part.reshape(len(points), -1) for part in parts], dim=1)

    count, half = len(sample), len(sample) // 2
    if not half:
        return False
    try:
        together = residuals(sample)
        if _agree(residuals(sample, seed=1), together):
            apart = residuals(sample[:half]), residuals(sample[half:])
        else:  # Its noise goes by a point's place, so each half keeps that, and gets other company.
            places = torch.arange(count)
            apart = (
                residuals(sample[places.clamp(max=half - 1)])[:half],
                residuals(sample[places.clamp(min=half)])[half:],
            )
    except Exception:  # It needs the whole step's points. Any other fault shows again with those.
        return True
    return not _agree(torch.cat(apart), together)


def _agree(a: Tensor, b: Tensor) -> bool:
    """Up to rounding, in each column."""
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    return bool(((a - b).abs() <= torch.finfo(a.dtype).eps ** 0.5 * b.abs().amax(0)).all())
