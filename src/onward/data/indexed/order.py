"""Which examples stand where in each epoch of an indexed dataset."""

from functools import partial
from typing import Any

import numpy as np
import torch

from onward.data.indexed import samplers
from onward.data.shuffle import BLOCK, Indices, permuted
from onward.data.spec import Data
from onward.errors import InputError
from onward.torchutil import rng


class Order:
    """The indices of any stretch of any epoch: in sequence, shuffled, or in the user's order."""

    def __init__(self, data: Data, seed: int, *, shuffle: bool, as_given: bool = False) -> None:
        self._data, self._seed, self._shuffle = data, seed, shuffle
        self._as_given = as_given
        # The stretch of an epoch that was computed last.
        self._epoch, self._start, self._known = 0, 0, np.empty(0, dtype=np.int64)
        if data.order is None:
            self.length = len(data.dataset)
        else:
            self._known = self._users_order(0)
            self.length = len(self._known)

    def indices(self, epoch: int, start: int, stop: int) -> Indices:
        if epoch != self._epoch or start < self._start or stop > self._start + len(self._known):
            self._compute(epoch, start, min(max(stop, start + BLOCK), self.length))
        return self._known[start - self._start : stop - self._start]

    def _compute(self, epoch: int, start: int, stop: int) -> None:
        if self._data.order is not None:
            start, known = 0, self._users_order(epoch)
            if len(known) != self.length:
                raise InputError(
                    f"order gave {self.length} indices for epoch 0 but {len(known)} for epoch "
                    f"{epoch}. Every epoch must have the same length: pad or cut the order."
                )
        elif self._shuffle:
            key = rng.derive(self._seed, rng.Purpose.SHUFFLE, epoch)
            known = permuted(self.length, key, start, stop)
        else:
            known = np.arange(start, stop, dtype=np.int64)
        self._epoch, self._start, self._known = epoch, start, known

    def _users_order(self, epoch: int) -> Indices:
        order = self._data.order
        assert order is not None
        seed = rng.derive(self._seed, rng.Purpose.SHUFFLE, epoch)
        rng.seed_all(seed)
        if hasattr(order, "set_epoch"):
            order.set_epoch(epoch)
        given = order(epoch) if callable(order) else order
        if samplers.gives_a_share(given) and not self._as_given:
            read = partial(self._read_share, epoch, seed)
            return samplers.whole_order(given, read, len(self._data.dataset))
        return self._read(epoch, given)

    def _read_share(self, epoch: int, seed: int, sampler: Any) -> Indices:
        rng.seed_all(seed)  # As on the rank whose share it is.
        share = list(sampler)
        return self._read(epoch, share) if share else np.empty(0, dtype=np.int64)

    def _read(self, epoch: int, given: Any) -> Indices:
        if isinstance(given, torch.Tensor):
            given = given.cpu().numpy()
        indices = np.array(given if isinstance(given, np.ndarray) else list(given))
        if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
            raise InputError(
                "order must give a flat, non-empty sequence of integer indices, but for epoch "
                f"{epoch} it gave {indices.dtype} of shape {indices.shape}."
            )
        samplers.check_range(indices, len(self._data.dataset), "order", epoch)
        return indices.astype(np.int64, copy=False)
