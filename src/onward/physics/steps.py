"""Constraints as a dataset for the Trainer.

An example is a slot: one of `batch_size × grad_agg_freq` equal parts of a step. A step's points
are a function of its number, and whichever pass or rank gets some slots takes that part of each
constraint's points. So the Trainer needs to know nothing of constraints, and saves nothing.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onward.conf import TrainingConf
from onward.data.spec import Data
from onward.errors import InputError
from onward.physics.constraints import Sample, Term
from onward.torchutil import rng
from onward.torchutil.tree import leaves


@dataclass
class Share:
    """A batch: some slots' part of each constraint."""

    samples: dict[str, Sample]
    scales: dict[str, float]
    """What a term's mean over its part counts for. The Trainer weighs a batch by its slots, but
    points seldom divide evenly over those."""
    held_out: bool
    problem: list[float]
    """Sums over every term's weight, target and fixed points. A resume compares its next batch with
    the checkpoint's, and by these it notices a change to any part of the problem."""


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which constraint an error is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"In the constraint {name!r}: {error}",)
        raise


def _sum_of(term: Term) -> float:
    numbers = (leaf for _, leaf in leaves(vars(term)) if isinstance(leaf, float | torch.Tensor))
    return math.fsum(float(torch.as_tensor(leaf, dtype=torch.float64).sum()) for leaf in numbers)


class Steps:
    def __init__(self, terms: Mapping[str, Term], conf: TrainingConf, *, held_out: bool) -> None:
        self._terms, self._conf, self._held_out = terms, conf, held_out
        self._slots = conf.batch_size * conf.grad_agg_freq
        self._problem = [_sum_of(term) for term in terms.values()]
        self._latest: dict[str, tuple[int, Sample]] = {}

    def as_data(self) -> Data:
        if self._held_out:
            return Data(self, collate_fn=self._collate)
        return Data(self, collate_fn=self._collate, order=self._epoch)

    def sample(self, name: str, step: int) -> Sample:
        """All of a constraint's points in a step, which counts from 0."""
        term, conf = self._terms[name], self._conf
        with naming(name):
            edition = term.edition(step, conf)
            if name not in self._latest or self._latest[name][0] != edition:
                # By name, so that adding a constraint changes no other's points.
                purpose = rng.Purpose.VALIDATION_LOAD if self._held_out else rng.Purpose.LOAD
                seed = rng.derive(conf.seed, purpose, xxh3_64_intdigest(name.encode()))
                self._latest[name] = edition, term.draw(edition, seed, conf)
        return self._latest[name][1]

    def __len__(self) -> int:
        return self._slots if self._held_out else 2**62

    def __getitem__(self, slot: int) -> int:
        return slot

    def _epoch(self, epoch: int) -> NDArray[np.int64]:
        """An epoch is as many steps as it takes to use every fixed point."""
        size = self._slots * max(term.steps_per_epoch(self._conf) for term in self._terms.values())
        return np.arange(epoch * size, (epoch + 1) * size)

    def _collate(self, slots: list[int]) -> Share:
        step, first = divmod(slots[0], self._slots)
        share = Share({}, {}, self._held_out, self._problem)
        for name in self._terms:
            whole = self.sample(name, step)
            # Rounded up, so that a step's first batch has some of every constraint.
            start, stop = (-(-n * len(whole) // self._slots) for n in (first, first + len(slots)))
            if start < stop:
                share.samples[name] = whole[start:stop]
                share.scales[name] = (stop - start) * self._slots / (len(whole) * len(slots))
        return share
