"""How examples and batches cross between a job and its workers."""

import io
import pickle
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from onward.torchutil.tree import raw_bytes

# Below this size a tensor crosses faster through the pipe than through shared memory.
_INLINE_BYTES = 128 * 1024


def to_worker(value: Any) -> bytes:
    """Pickle it now. A queue would do so in a thread, where a failure leaves the job waiting."""
    file = io.BytesIO()
    _ByValue(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch would send a row along with the whole tensor that it is a view of.
        inline = type(value) is torch.Tensor and _is_plain(value)
        return _inline(value) if inline else NotImplemented


def reduce_from_worker(tensor: torch.Tensor) -> Any:
    inline = _is_plain(tensor) and tensor.nbytes <= _INLINE_BYTES
    return _inline(tensor) if inline else reduce_tensor(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested
    bare = not (tensor.requires_grad or tensor.is_quantized)
    return dense and bare and tensor.is_contiguous() and tensor.numel() > 0


def _inline(tensor: torch.Tensor) -> Any:
    return _rebuild, (bytearray(raw_bytes(tensor)), tensor.dtype, tuple(tensor.shape))


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The clone is aligned like any other tensor; BLAS may round differently otherwise.
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()
