"""A folder of image and video files, decoded into memory."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.errors import InputError, needs_extra

with needs_extra("recipes"):
    import av
    from PIL import Image, ImageOps, UnidentifiedImageError

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".gif")
MAX_PIXELS = 2**26
"""In one picture, before or after resizing."""
MAX_BYTES = 2**33
"""For everything, after resizing."""

# Both libraries go by content, not by name. FFmpeg would follow a playlist to other files and
# hosts, and Pillow would hand PostScript to an interpreter.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,gif"
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")
# Before version 19, PyAV refuses a file whose tags aren't UTF-8, unless it is told otherwise.
_LAX_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_WANTED = (
    "Pass a folder of your own images or videos, or both, as data.path=path/to/folder. "
    f"These are read, in subfolders too: {' '.join(IMAGES + VIDEOS)}"
)


def read_media(path: object, shorter_side: tuple[int, int], max_frames: int) -> list[Tensor]:
    """Each file as uint8 [frames, 3, height, width], with its shorter side within the range."""
    media, total = [], 0
    for file in _find(path):
        frames = []
        try:
            decode = _video_frames if file.suffix.lower() in VIDEOS else _image_frames
            size = None
            for picture in islice(decode(file), max_frames):
                size = size or _fitted(picture.size, *shorter_side)  # A stream may change its own.
                if (total := total + 3 * size[0] * size[1]) > MAX_BYTES:
                    raise ValueError(
                        f"with it, the data passes {MAX_BYTES:,} bytes, the limit. "
                        "Lower data.size or data.max_frames"
                    )
                frames.append(np.asarray(picture.resize(size, Image.Resampling.LANCZOS)))
            if not frames:
                raise ValueError("it has no frames")
        except (
            OSError,
            ValueError,
            SyntaxError,
            av.FFmpegError,
            Image.DecompressionBombError,
        ) as e:
            cause = str(getattr(e, "strerror", None) or e).rstrip(".")
            raise InputError(f"Could not read {file}: {cause}.") from None
        media.append(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))
    return media


def _find(given: object) -> list[Path]:
    if given is None:
        raise InputError(f"The video recipe has no data to download. {_WANTED}")
    path = Path(str(given)).expanduser()
    if not path.exists():
        raise InputError(f"data.path: {path} doesn't exist. {_WANTED}")
    files = [
        file
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.suffix.lower() in IMAGES + VIDEOS
        and file.is_file()
        # Such as thumbnail caches, and the ._twin that macOS leaves beside each file.
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(f"data.path: there is no image or video in {path}. {_WANTED}")
    return files


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width:,}×{height:,} pixels are more than {MAX_PIXELS:,}, the limit")


def _fitted(size: tuple[int, int], least: int, most: int) -> tuple[int, int]:
    scale = min(max(min(size), least), most) / min(size)
    width, height = (round(side * scale) for side in size)
    _check_size(width, height)
    return width, height


def _image_frames(file: Path) -> Iterator[Image.Image]:
    try:
        opened = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("it is damaged, or no image") from None
    with opened:
        _check_size(*opened.size)
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these at 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no agreed white. Save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    yield image.convert("RGB")


def _video_frames(file: Path) -> Iterator[Image.Image]:
    options = {"format_whitelist": _CONTAINERS}
    # An absolute path, or FFmpeg would take a name with a colon for an address.
    with av.open(str(file.absolute()), options=options, **_LAX_TAGS) as container:
        for stream in container.streams.video[:1]:
            if stream.codec_context is None:
                raise ValueError("there is no decoder for it")
            _check_size(stream.width, stream.height)
            for frame in container.decode(stream):
                yield Image.fromarray(_upright(frame))


def _upright(frame: Any) -> np.ndarray:
    """A phone stores its sensor's rows, and a matrix that says how to turn or mirror them."""
    pixels: np.ndarray = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The pixel at (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
