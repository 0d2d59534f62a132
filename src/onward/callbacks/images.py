"""From whatever a callback calls an image to a PNG file's content."""

import io
import math
from typing import Any

import numpy as np
import torch

from onward.callbacks.arrays import Array, as_array, as_numbers
from onward.errors import InputError

MAX_VALUES = 2**27
_CHANNELS = (1, 3, 4)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_GAP = 2


def encode_image(image: Any, what: str) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(file, format="png")
        return file.getvalue()
    if isinstance(image, Image.Image):
        _check_size((image.height, image.width, len(image.getbands())), what)
    # Modes I and F hold numbers of any range, which are scaled like an array's.
    if not isinstance(image, Image.Image) or image.mode.startswith(("I", "F")):
        tiles = _as_bytes(_as_batch(image, what))
        grid = _grid(tiles)
        image = Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid)
    elif image.mode not in _PNG_MODES:
        image = image.convert("RGB")
    image.save(file, format="PNG")
    return file.getvalue()


def _check_size(shape: tuple[int, ...], what: str) -> None:
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise InputError(f"{what} has the shape {shape}. It must have 1 to {MAX_VALUES:,} values.")


def _as_batch(image: Any, what: str) -> Array:
    """As N×H×W×C."""
    if isinstance(image, list | tuple) and image and all(map(_is_a_tile, image)):
        batches = [_as_batch(tile, what) for tile in image]
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise InputError(f"{what} is a list of images of different sizes.")
        _check_size((sum(map(len, batches)), *batches[0].shape[1:]), what)
        return np.concatenate(batches)
    if getattr(image, "mode", None) in ("P", "LA", "CMYK", "YCbCr", "HSV"):
        image = image.convert("RGB")
    numbers = as_numbers(image, what)
    _check_size(shape := tuple(numbers.shape), what)
    first, last = (shape[-3] in _CHANNELS, shape[-1] in _CHANNELS) if shape[2:] else (False, False)
    if len(shape) == 2:
        return as_array(numbers)[None, :, :, None]
    if len(shape) > 4 or not (first or last):
        raise InputError(
            f"{what} has the shape {shape}. It must be H×W, C×H×W or H×W×C with 1, 3 or 4 "
            "channels, or a batch of those with channels. For N×H×W, pass images[:, None]."
        )
    batch = as_array(numbers).reshape(-1, *shape[-3:])
    # Where the shape fits both ways, each library's custom decides.
    channels_first = first and (not last or torch.is_tensor(image))
    return batch.transpose(0, 2, 3, 1) if channels_first else batch


def _is_a_tile(item: Any) -> bool:
    return getattr(item, "ndim", 0) >= 2 or hasattr(item, "getbands")


def _as_bytes(batch: Array) -> Array:
    """Floats in [0, 1] and integers in [0, 255] keep their brightness. Any other range is
    stretched from black to white, which suits standardised inputs and activations."""
    if batch.dtype == np.uint8:
        return batch
    values, white = batch.astype(np.float64), 255 if batch.dtype.kind in "iu" else 1
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    if low >= high or (low >= 0 and high <= white):
        low, high = 0, white
    # Halved first, or the widest range would overflow.
    shares = (np.nan_to_num(values.clip(low, high), nan=low) / 2 - low / 2) / (high / 2 - low / 2)
    pixels: Array = np.rint(255 * shares).astype(np.uint8)
    return pixels


def _grid(tiles: Array) -> Array:
    count, height, width, channels = tiles.shape
    columns = count if count <= 8 else max(8, math.isqrt(count))
    rows, down, across = math.ceil(count / columns), height + _GAP, width + _GAP
    grid = np.full((rows * down - _GAP, columns * across - _GAP, channels), 255, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * down, index % columns * across
        grid[top : top + height, left : left + width] = tile
    return grid
