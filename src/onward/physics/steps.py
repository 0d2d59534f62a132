"""Constraints as a dataset for the Trainer.

An example is a slot: one of `batch_size × grad_agg_freq` equal parts of a step. A step's points
are a function of its number, and whichever pass or rank gets some slots takes that part of each
constraint's points. So the Trainer needs to know nothing of constraints, and saves nothing. Points
that depend on the model are the exception, and adapter.py keeps those.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onward.conf import TrainingConf
from onward.data.kinds import Portions
from onward.data.spec import Data
from onward.errors import InputError
from onward.physics.geometry import DomainSampler
from onward.physics.interception import Intercepting
from onward.physics.terms import Sample, Term
from onward.torchutil import rng
from onward.torchutil.tree import leaves


@dataclass
class Part:
    sample: Sample
    scale: float
    """What the mean over these points counts for. The Trainer weighs a batch by its slots, but
    points seldom divide evenly over those."""


@dataclass
class Share:
    """A batch: `count` of a step's `slots`, from `first` on."""

    step: int
    first: int
    count: int
    slots: int
    held_out: bool
    parts: dict[str, Part | None]
    """Of each constraint whose sampler doesn't look at the model. None has no points here."""
    problem: list[float]
    """Sums over every term's weight, target and fixed points. A resume compares its next batch with
    the checkpoint's, and by these it notices a change to any part of the problem."""

    def part_of(self, whole: Sample) -> Part | None:
        # Rounded up, so that a step's first batch has some of every constraint.
        ends = self.first, self.first + self.count
        start, stop = (-(-n * len(whole) // self.slots) for n in ends)
        scale = (stop - start) * self.slots / (len(whole) * self.count)
        return Part(whole[start:stop], scale) if start < stop else None


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which constraint an error is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"In the constraint {name!r}: {error}",)
        raise


def _sum_of(term: Term) -> float:
    found = (leaf for _, leaf in leaves(vars(term)))
    numbers = (leaf for leaf in found if isinstance(leaf, float | torch.Tensor))
    return math.fsum(float(torch.as_tensor(leaf, dtype=torch.float64).sum()) for leaf in numbers)


class _UsesParameters(BaseException):
    """Leaves a sampler, whatever errors that catches."""


def _refuse_parameter(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.nn.Parameter):
        raise _UsesParameters
    return tensor


class Steps(Portions):
    """The dataset of all steps' slots, which `_collate` turns into each constraint's points."""

    unit = "points"

    def __init__(
        self, terms: Mapping[str, Term], conf: TrainingConf, training: "Steps | None" = None
    ) -> None:
        """Given `training`'s steps, these are the held-out ones."""
        self.terms, self._conf, self._held_out = terms, conf, training is not None
        self.model_dependent: set[str] = set() if training is None else training.model_dependent
        """The constraints whose samplers have been seen to look at a model."""
        self._slots = conf.batch_size * conf.grad_agg_freq
        self.sums = {name: _sum_of(term) for name, term in terms.items()}
        points = sum(term.rows_per_step(conf) * term.points_per_row for term in terms.values())
        self.per_example = points / self._slots
        self._latest: dict[str, dict[int, Sample]] = {name: {} for name in terms}

    def as_data(self) -> Data:
        if self._held_out:
            return Data(self, collate_fn=self._collate)
        return Data(self, collate_fn=self._collate, order=self._epoch)

    def draw(self, name: str, edition: int) -> Sample:
        """It seeds the generators by name, so that a new constraint changes no other's points."""
        purpose = rng.Purpose.VALIDATION_LOAD if self._held_out else rng.Purpose.LOAD
        seed = rng.derive(self._conf.seed, purpose, xxh3_64_intdigest(name.encode()))
        return self.terms[name].draw(edition, seed, self._conf)

    def sample(self, name: str, step: int) -> Sample | None:
        """All of a constraint's points in a step, which counts from 0; or None if its sampler
        looks at a model, and so mustn't be called just any time."""
        latest = self._latest[name]
        if name in self.model_dependent:
            return None
        sampler = self.terms[name].sampler
        is_whole_domain = sampler is None or (
            isinstance(sampler, DomainSampler) and not sampler.where
        )
        with naming(name):
            if (edition := self.terms[name].edition(step, self._conf)) in latest:
                return latest[edition]
            try:
                # Watching slows a draw. A whole domain's sampler does the same every time, so only
                # its first draw is watched.
                is_known = latest and is_whole_domain
                with nullcontext() if is_known else Intercepting(_refuse_parameter):
                    sample = self.draw(name, edition)
            except _UsesParameters:
                self.model_dependent.add(name)
                return None
        # The one before stays, as the next step's batch may be loaded while this one runs.
        self._latest[name] = dict([*latest.items()][-1:]) | {edition: sample}
        return sample

    def whole(self, name: str, step: int) -> Sample:
        """Like `sample`, but a sampler that looks at the model is called too, and sees the model as
        it is now. The generators stay as they are."""
        with rng.preserved(torch.device("cpu")):
            if (sample := self.sample(name, step)) is not None:
                return sample
            with naming(name), torch.enable_grad():
                return self.draw(name, self.terms[name].edition(step, self._conf))

    def __len__(self) -> int:
        return self._slots if self._held_out else 2**62

    def __getitem__(self, slot: int) -> int:
        return slot

    def _epoch(self, epoch: int) -> NDArray[np.int64]:
        """An epoch is as many steps as it takes to use every fixed point."""
        size = self._slots * max(term.steps_per_epoch(self._conf) for term in self.terms.values())
        return np.arange(epoch * size, (epoch + 1) * size)

    def _collate(self, slots: list[int]) -> Share:
        step, first = divmod(slots[0], self._slots)
        share = Share(
            step, first, len(slots), self._slots, self._held_out, {}, [*self.sums.values()]
        )
        for name in self.terms:
            if (whole := self.sample(name, step)) is not None:
                share.parts[name] = share.part_of(whole)
        return share
