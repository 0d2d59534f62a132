"""Seeds as a function of position, so that no generator's state ever has to be saved."""

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch
from xxhash import xxh3_64_intdigest


class Purpose(IntEnum):
    """What a seed is for. The numbers are part of every run's results: never change them."""

    SHUFFLE = 1
    LOAD = 2
    FORWARD = 3
    UPDATE = 4
    HOOK = 5
    VALIDATION_LOAD = 6
    VALIDATION_FORWARD = 7
    MIXTURE = 8
    TRANSFORM = 9
    SHUFFLE_BUFFER = 10


_pack = struct.Struct("<5Q").pack
_MASK = 2**64 - 1
_HOST = torch.device("cpu")


def derive(seed: int, purpose: Purpose, a: int = 0, b: int = 0, c: int = 0) -> int:
    """A 64-bit hash of the parts. Adding them up instead would collide between runs."""
    return xxh3_64_intdigest(_pack(seed & _MASK, purpose, a, b, c))


def seed_torch(value: int, device: torch.device | None = None) -> None:
    # torch.manual_seed visits every backend and takes a hundred times as long.
    torch.default_generator.manual_seed(value)
    if device is None or device == _HOST:
        return
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    else:
        torch.manual_seed(value)


def seed_all(value: int, device: torch.device | None = None) -> None:
    """Seed torch (on the CPU and on `device`), NumPy and `random`."""
    seed_torch(value, device)
    # torch's CPU generator reads the low half only. NumPy runs the same algorithm, so with the
    # same bits it would repeat torch's numbers.
    np.random.seed(value >> 32)
    random.seed(value)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were found."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
