"""The token files that a dataset reads, however it wraps them."""

from collections.abc import Iterable
from typing import Any

import torch

from onward.data.tokens.shards import Shards

_MOST_OBJECTS = 20_000  # A larger container holds examples, not datasets.


def files_of(dataset: Any) -> dict[str, str]:
    """A fingerprint of each token file, by its name."""
    files: dict[str, str] = {}
    found, seen = [dataset], {id(dataset)}
    for holder in found:
        if isinstance(holder, Shards):
            for name, fingerprint in holder.fingerprints().items():
                files[f"{name} (file {len(files) + 1})" if name in files else name] = fingerprint
        elif len(found) < _MOST_OBJECTS:
            found += [part for part in _parts(holder) if _may_hold_files(part, seen)]
    return files


def _parts(holder: Any) -> Iterable[Any]:
    if isinstance(holder, list | tuple | dict):
        items = holder.values() if isinstance(holder, dict) else holder
        return items if len(holder) < _MOST_OBJECTS else ()
    return getattr(holder, "__dict__", {}).values()


def _may_hold_files(part: Any, seen: set[int]) -> bool:
    kind = type(part)
    holds = kind is Shards or hasattr(kind, "__getitem__")
    if not holds or issubclass(kind, str | torch.Tensor) or id(part) in seen:
        return False
    seen.add(id(part))
    return True
