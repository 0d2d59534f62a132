"""A state dict as one safetensors file.

Dense tensors are under their own keys, for any tool to read. The other entries, such as sparse
tensors and the packed weights of quantized layers, are a skeleton in the file's metadata.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from onward.checkpoint import codec
from onward.checkpoint.tensorfile import (
    Names,
    described,
    is_dense,
    is_valid_name,
    restore_dtype,
    serialize,
    tensor_node,
)

_SKELETON = "onward_skeleton"


def serialize_weights(
    weights: Mapping[str, Any], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    tensors = {key: value for key, value in weights.items() if is_plain(key, value)}
    names = Names(tensors)

    def put(path: str, tensor: torch.Tensor) -> codec.Node:
        node = tensor_node(path, tensor) | {"name": names.unique(path)}
        tensors[node["name"]] = tensor
        return node

    others = [(key, value) for key, value in weights.items() if key not in tensors]
    if others:
        nodes = [
            [codec.encode(key, key, put), codec.encode(item, key, put)] for key, item in others
        ]
        parts = [name for name in tensors if name in names.given]
        metadata = {**metadata, _SKELETON: json.dumps({"entries": nodes, "parts": parts})}
    return serialize(tensors, metadata, "model")


def is_plain(key: str, value: Any) -> bool:
    """Whether the entry is in the file as it is in the state dict."""
    return isinstance(value, torch.Tensor) and is_dense(value) and is_valid_name(key)


class WeightsFile:
    """Any safetensors file, read like the library's, but with the skeleton's entries whole."""

    def __init__(self, path: Path) -> None:
        self._file: Any = safe_open(path, framework="pt")
        skeleton = json.loads(self.metadata().get(_SKELETON, '{"entries": [], "parts": []}'))
        self._nodes = {codec.decode(key, self._part): node for key, node in skeleton["entries"]}
        self._plain = sorted({*self._file.keys()} - {*skeleton["parts"]})

    def metadata(self) -> dict[str, str]:
        return self._file.metadata() or {}

    def keys(self) -> list[str]:
        return [*self._plain, *self._nodes]

    def get_tensor(self, key: str) -> Any:
        if key in self._nodes:
            return codec.decode(self._nodes[key], self._part)
        return self._file.get_tensor(key)

    def layout(self) -> dict[str, tuple[str, list[int]]]:
        """Each tensor's dtype and shape, from the header alone."""
        slices = {key: self._file.get_slice(key) for key in self._plain}
        plain = {key: described(it.get_dtype(), it.get_shape()) for key, it in slices.items()}
        others = {key: codec.described(node) for key, node in self._nodes.items()}
        return plain | {key: entry for key, entry in others.items() if entry}

    def _part(self, node: codec.Node, like: Any) -> torch.Tensor:
        stored = self._file.get_tensor(node["name"])
        return restore_dtype(stored, codec.dtype_named(node["dtype"])).view(node["shape"]).clone()
