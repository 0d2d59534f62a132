"""Values that are saved as a tuple of simpler ones: how each is taken apart and built again.

Each builder makes one known type from data, which it must not trust.
"""

import random
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from onward.checkpoint import sparse_and_quantized
from onward.errors import CheckpointError

_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_MAX_SEED_POOL = 1024


def _torch_generator(device_type: str, state: torch.Tensor) -> torch.Generator:
    if torch.device(device_type).type == "cuda" and not torch.cuda.is_available():
        raise CheckpointError("The checkpoint holds a GPU's torch.Generator, and here is no GPU.")
    return torch.Generator(device_type).set_state(state.clone())


def _seed_sequence_parts(seeds: Any) -> tuple[Any, ...]:
    _check_pool(seeds.pool_size)
    return seeds.entropy, seeds.spawn_key, seeds.pool_size, seeds.n_children_spawned


def _seed_sequence(entropy: Any, key: Any, pool: int, spawned: int) -> np.random.SeedSequence:
    _check_pool(pool)
    return np.random.SeedSequence(
        entropy, spawn_key=key, pool_size=pool, n_children_spawned=spawned
    )


def _check_pool(size: int) -> None:
    if size > _MAX_SEED_POOL:
        raise ValueError(f"its pool_size is over {_MAX_SEED_POOL}")


def _bit_generator(state: dict[str, Any], seeds: np.random.SeedSequence | None) -> Any:
    """The state decides the numbers to come, and `seeds` the children that spawn() makes."""
    # NumPy reads its buffers at these positions without checking them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position lies outside its buffer")
    bits = _BIT_GENERATORS[state["bit_generator"]](seeds or 0)
    bits.state = state
    return bits


def _random_state_parts(generator: np.random.RandomState) -> tuple[Any, ...]:
    state = generator.get_state(legacy=False)
    if (name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise ValueError(f"its bit generator, {name}, is not one of NumPy's own")
    return (state,)


def _random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state, None))
    generator.set_state(state)  # It may hold the second of a pair of normal numbers.
    return generator


def _python_random(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _bounds(value: range | slice) -> tuple[Any, ...]:
    return value.start, value.stop, value.step


_TAKE_APART: dict[type, tuple[str, Callable[[Any], tuple[Any, ...]]]] = {
    range: ("range", _bounds),
    slice: ("slice", _bounds),
    bytearray: ("bytearray", lambda data: (bytes(data),)),
    SimpleNamespace: ("namespace", lambda space: (vars(space),)),
    PurePosixPath: ("posix_path", lambda path: (str(path),)),
    PureWindowsPath: ("windows_path", lambda path: (str(path),)),
    # An array would drop the zeros at the end of these two.
    np.str_: ("numpy_str", lambda text: ("".join(text),)),
    np.bytes_: ("numpy_bytes", lambda data: (bytes(iter(data)),)),
    random.Random: ("random", lambda generator: (generator.getstate(),)),
    torch.Generator: ("torch_generator", lambda it: (it.device.type, it.get_state())),
    np.random.Generator: ("numpy_generator", lambda generator: (generator.bit_generator,)),
    np.random.RandomState: ("random_state", _random_state_parts),
    np.random.SeedSequence: ("seed_sequence", _seed_sequence_parts),
    **dict.fromkeys(
        _BIT_GENERATORS.values(), ("bit_generator", lambda bits: (bits.state, bits.seed_seq))
    ),
    torch.ScriptObject: ("quantized_cell", sparse_and_quantized.cell_parts),
}

BUILDERS: dict[str, Callable[..., Any]] = {
    "range": range,
    "slice": slice,
    "bytearray": lambda data: bytearray(memoryview(data)),  # A number would be taken for a size.
    "namespace": lambda entries: SimpleNamespace(**entries),
    "posix_path": PurePosixPath,
    "windows_path": PureWindowsPath,
    "numpy_str": np.str_,
    "numpy_bytes": lambda data: np.bytes_(bytes(memoryview(data))),
    "random": _python_random,
    "torch_generator": _torch_generator,
    "numpy_generator": np.random.Generator,
    "random_state": _random_state,
    "seed_sequence": _seed_sequence,
    "bit_generator": _bit_generator,
    "quantized_cell": sparse_and_quantized.cell,
    "quantized": sparse_and_quantized.quantized,
    "sparse": sparse_and_quantized.coordinates,
    "compressed": sparse_and_quantized.compressed,
}


def take_apart(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The tag and the parts of a composite. One that couldn't be built again raises."""
    if isinstance(value, torch.Tensor):
        return sparse_and_quantized.take_apart(value)
    if type(value) not in _TAKE_APART:
        return None
    tag, parts_of = _TAKE_APART[type(value)]
    return tag, parts_of(value)
