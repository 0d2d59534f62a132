"""Keeping the points that depend on the model: chosen before a step, and checkpointed.

All other points are a function of the step, and come with the batch. These can't, as a batch may be
loaded early, in another process, or again after a resume.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.distributed import World
from onward.errors import some, warn
from onward.physics.steps import Steps, naming
from onward.physics.terms import Sample, Term
from onward.state.inventory import data_in
from onward.torchutil import rng
from onward.torchutil.modules import without_replica_wrapper
from onward.torchutil.tree import digest


@dataclass
class _Held:
    sample: Sample
    edition: int
    remembered: dict[str, str]
    """Of the variables that the sampler changed as it drew, a digest of what it left in each."""


class Adapter(Callback):
    """Draws those points on rank 0, for all ranks. Checkpoints hold this class's name."""

    def __init__(self, steps: Steps, coupled: Container[str]) -> None:
        self._steps, self._coupled = steps, coupled
        self._held: dict[str, _Held] = {}
        """The points of the step under way, or else of the latest."""
        self._has_resumed = False

    def holds(self, name: str) -> bool:
        return name in self._held

    def whole(self, name: str, step: int) -> Sample:
        """All of a constraint's points, of either kind."""
        return self._held[name].sample if self.holds(name) else self._steps.whole(name, step)

    def on_fit_start(self, run: Run) -> None:
        self._held, self._has_resumed = {}, False

    def on_batch_start(self, run: Run) -> None:
        if self._has_resumed and run.rank == 0:  # By now, all callbacks have their states back.
            self._warn_of_lost_memory()
        self._has_resumed = False
        with rng.preserved(run.device):  # A draw seeds the generators, which later hooks share.
            for name, term in self._steps.terms.items():
                if term.adapt or term.causal or self._steps.sample(name, run.step) is None:
                    self._held[name] = World.on_host().on_first(partial(self._next, name, run))
                else:
                    self._held.pop(name, None)

    def on_step_end(self, run: Run) -> None:
        for name, held in self._held.items():
            if held.sample.importance is not None and run.due(run.conf.summary_freq):
                run.log(f"causal/{name}", float(held.sample.importance.min()))

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        for name, held in self._held.items():
            checkpoint[name] = {
                "rows": [*held.sample.rows],
                "importance": held.sample.importance,
                "edition": held.edition,
                "remembered": held.remembered,
                "term": self._steps.sums[name],
                "model_dependent": name in self._steps.model_dependent,
            }

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        self._has_resumed = True
        for name in checkpoint.keys() & self._steps.terms.keys():
            saved, rows = checkpoint[name], self._steps.terms[name].rows_per_step(run.conf)
            if (saved["term"], len(saved["rows"][0])) == (self._steps.sums[name], rows):
                sample = Sample(tuple(saved["rows"]), (), saved["importance"])
                self._held[name] = _Held(sample, saved["edition"], saved["remembered"])
                if saved["model_dependent"]:
                    self._steps.model_dependent.add(name)

    def _warn_of_lost_memory(self) -> None:
        """The held points would hide this from the resume's own check, until the next draw."""
        for name, held in self._held.items():
            now = _variables(self._steps.terms[name]) if held.remembered else {}
            if lost := [key for key, left in held.remembered.items() if now.get(key) != left]:
                warn(
                    f"The sampler of {name!r} keeps state in {some(lost, 3)}, which no checkpoint "
                    "holds, so this run won't go on as it would have. Save that state in a "
                    "callback's on_checkpoint_save, and restore it in on_checkpoint_load."
                )

    def _next(self, name: str, run: Run) -> _Held:
        term, model = self._steps.terms[name], without_replica_wrapper(run.state.model)
        edition, held = term.edition(run.step, run.conf), self._held.get(name)
        pieces = 1 if name in self._coupled else run.conf.grad_agg_freq
        squares = partial(_squared_residuals, term, model, pieces)
        with naming(name), rng.preserved(run.device):
            if held is None or held.edition != edition:
                before, count = _variables(term), term.adapt.pool if term.adapt else 1
                pool = [self._steps.draw(name, edition * count + n) for n in range(count)]
                changed = {k: v for k, v in _variables(term).items() if before.get(k) != v}
                held = _Held(pool[0], edition, (held.remembered if held else {}) | changed)
                if term.adapt:
                    chosen = term.adapt.choose(torch.cat([*map(squares, pool)]), len(pool[0]))
                    columns = zip(*(part.rows for part in pool), strict=True)
                    held.sample = Sample(tuple(torch.cat(parts)[chosen] for parts in columns))
            if term.causal:
                weights = term.causal.weights(held.sample.rows[0][:, -1], squares(held.sample))
                held.sample = replace(held.sample, importance=weights)
        return held


def _variables(term: Term) -> dict[str, str]:
    return {path: digest(value) for path, value in data_in(term.sampler, "sampler")}


@torch.enable_grad()
def _squared_residuals(term: Term, model: nn.Module, pieces: int, sample: Sample) -> Tensor:
    """Each point's, found in pieces that need no more memory than a batch. Equations' weights
    count only against each other, so that a causal tolerance goes with the logged losses."""
    size, found = -(-len(sample) // pieces), []
    for start in range(0, len(sample), size):
        piece = sample[start : start + size]
        equations = term.evaluate(model, piece)
        heaviest, total = max(map(term.weight_of, equations)) or 1.0, torch.zeros(())
        for equation, fields in equations.items():
            squares = fields.residual.detach().reshape(len(piece), -1).square().mean(1)
            total = total + term.weight_of(equation) / heaviest * squares
        found.append(total)
    return torch.cat(found).cpu().double()
