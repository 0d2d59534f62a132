"""Keeping the points that depend on the model: chosen before a step, and checkpointed.

All other points are a function of the step, and come with the batch. These can't, as a batch may be
loaded early, in another process, or again after a resume.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.distributed import World
from onward.physics.steps import Steps, naming
from onward.physics.terms import Sample, Term
from onward.torchutil import rng
from onward.torchutil.modules import without_replica_wrapper


class Adapter(Callback):
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.held: dict[str, Sample] = {}
        """The points of the step under way, or else of the latest."""
        self._editions: dict[str, int] = {}

    def whole(self, name: str, step: int) -> Sample:
        """All of a constraint's points, of either kind."""
        return self.held.get(name) or self._steps.whole(name, step)

    def on_fit_start(self, run: Run) -> None:
        self.held, self._editions = {}, {}

    def on_batch_start(self, run: Run) -> None:
        for name, term in self._steps.terms.items():
            if term.adapt or term.causal or self._steps.sample(name, run.step) is None:
                self.held[name] = World.on_host().on_first(partial(self._next, name, run))
                self._editions[name] = term.edition(run.step, run.conf)
            else:
                self.held.pop(name, None)

    def on_step_end(self, run: Run) -> None:
        if self.held and run.due(run.conf.summary_freq):
            for name, sample in self.held.items():
                if sample.importance is not None:
                    run.log(f"causal/{name}", float(sample.importance.min()))

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        for name, sample in self.held.items():
            checkpoint[name] = {"rows": [*sample.rows], "importance": sample.importance}
            checkpoint[name] |= {"edition": self._editions[name], "term": self._steps.sums[name]}

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        for name, term in self._steps.terms.items():
            saved = checkpoint.get(name)
            same = saved and saved["term"] == self._steps.sums[name]
            if saved and same and len(saved["rows"][0]) == term.rows_per_step(run.conf):
                self.held[name] = Sample(tuple(saved["rows"]), (), saved["importance"])
                self._editions[name] = saved["edition"]

    def _next(self, name: str, run: Run) -> Sample:
        term, model = self._steps.terms[name], without_replica_wrapper(run.state.model)
        edition = term.edition(run.step, run.conf)
        squares = partial(_squared_residuals, term, model, run.conf.grad_agg_freq)
        with naming(name), rng.preserved(run.device):
            if name in self.held and self._editions[name] == edition:
                sample = self.held[name]
            elif term.adapt:
                first = edition * term.adapt.pool
                pool = [self._steps.draw(name, first + n) for n in range(term.adapt.pool)]
                chosen = term.adapt.choose(torch.cat([*map(squares, pool)]), len(pool[0]))
                columns = zip(*(part.rows for part in pool), strict=True)
                sample = Sample(tuple(torch.cat(parts)[chosen] for parts in columns))
            else:
                sample = self._steps.draw(name, edition)
            if not term.causal:
                return sample
            weights = term.causal.weights(sample.rows[0][:, -1], squares(sample))
            return replace(sample, importance=weights)


@torch.enable_grad()
def _squared_residuals(term: Term, model: nn.Module, batches: int, sample: Sample) -> Tensor:
    """Each point's part in the loss, found in pieces that need no more memory than a batch."""
    size, found = -(-len(sample) // batches), []
    for start in range(0, len(sample), size):
        piece = sample[start : start + size]
        by_equation = [
            term.weight_of(equation) * fields.residual.detach().reshape(len(piece), -1).square()
            for equation, fields in term.evaluate(model, piece).items()
        ]
        found.append(torch.stack([part.mean(1) for part in by_equation]).sum(0))
    return torch.cat(found).cpu().double()
