"""The sizes that the reader accepts, and the refusal of a state that would pass them."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from onward.errors import InputError

MAX_MANIFEST_BYTES = 16 * 2**20
MAX_STATE_BYTES = 2**30
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

_NAMED_LEVELS = 4


def skeleton_bytes(skeleton: Mapping[str, Any]) -> bytes:
    text = json.dumps(skeleton, separators=(",", ":")).encode()
    if len(text) > MAX_STATE_BYTES:
        raise InputError(
            f"{_largest_node(skeleton['sections'])} can't be saved: with it, the state's plain "
            f"values take {len(text):,} bytes of JSON, and the limit is {MAX_STATE_BYTES:,}. "
            "Nothing was written. Keep large data in tensors or NumPy arrays."
        )
    return text


def check_header(size: int, entries: Mapping[str, Any], section: str) -> None:
    """`entries` are named by their paths, below `section` if there is one."""
    if size > MAX_HEADER_BYTES:
        part = "/".join(filter(None, [section, _largest_prefix(entries, alone=not section)]))
        raise InputError(
            f"{part} can't be saved: with it, the list of {len(entries):,} tensors takes {size:,} "
            f"bytes, and safetensors reads at most {MAX_HEADER_BYTES:,}. Nothing was written. "
            "Join small tensors into larger ones, or give them shorter names."
        )


def _largest_node(node: Any) -> str:
    """The path of the largest section, and on into any part that makes up most of it."""
    path: list[str] = []
    while isinstance(node, dict) and node and "$" not in node and len(path) < _NAMED_LEVELS:
        sizes = Counter({key: len(key) + len(json.dumps(item)) for key, item in node.items()})
        if (key := _dominant(sizes, or_largest=not path)) is None:
            break
        path.append(key[:100])
        node = node[key]
    return "/".join(path)


def _largest_prefix(entries: Mapping[str, Any], alone: bool) -> str:
    path: list[str] = []
    rest = [
        (name.split("/", _NAMED_LEVELS), len(name) + len(str(e))) for name, e in entries.items()
    ]
    for level in range(_NAMED_LEVELS):
        rest = [(keys, size) for keys, size in rest if len(keys) > level]
        sizes: Counter[str] = Counter()
        for keys, size in rest:
            sizes[keys[level]] += size
        if not sizes or (key := _dominant(sizes, or_largest=alone and not path)) is None:
            break
        path.append(key[:100])
        rest = [(keys, size) for keys, size in rest if keys[level] == key]
    return "/".join(path)


def _dominant(sizes: Counter[str], or_largest: bool) -> str | None:
    ((key, size),) = sizes.most_common(1)
    return key if or_largest or 2 * size > sizes.total() else None
