"""Noisy patches of images and clips."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.checks import whole_number
from onward.errors import InputError
from onward.recipes.video.media import read_media


class Batch(NamedTuple):
    """The frames of all examples in a row. An image is a clip of one frame."""

    noisy: Tensor
    clean: Tensor
    starts: Tensor
    """Whether a frame is the first of its example."""
    images: int
    clips: int


def collate(examples: list[tuple[Tensor, Tensor]]) -> Batch:
    noisy, clean = zip(*examples, strict=True)
    starts = torch.cat([torch.arange(len(frames)) == 0 for frames in clean])
    images = sum(len(frames) == 1 for frames in clean)
    return Batch(torch.cat(noisy), torch.cat(clean), starts, images, len(clean) - images)


@dataclass
class Patches:
    """Random squares, as (noisy, clean). If there are both kinds, every other one is a clip."""

    media: list[Tensor]
    conf: Any
    length: int
    fixed: bool
    """Whether an index always gives the same patch and noise, whatever the run's seed."""

    def __post_init__(self) -> None:
        self._crop, frames, self._noise = self.conf.crop, self.conf.frames, self.conf.noise / 255
        images = [source[:1] for source in self.media if len(source) < frames]
        videos = [source for source in self.media if len(source) >= frames]
        self._kinds = [kind for kind in ((images, 1), (videos, frames)) if kind[0]]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(int(index)) if self.fixed else None

        def draw(choices: int) -> int:
            return int(torch.randint(choices, (), generator=generator))

        sources, frames = self._kinds[index % len(self._kinds)]
        patch = sources[draw(len(sources))]
        for axis, size in ((0, frames), (2, self._crop), (3, self._crop)):
            patch = patch.narrow(axis, draw(patch.shape[axis] - size + 1), size)
        clean = patch / 255
        return clean + self._noise * torch.randn(clean.shape, generator=generator), clean


def load(conf: Any) -> tuple[Patches, Patches]:
    """The right edge of every picture is held out, so even one file can be split."""
    least = {"crop": 2, "frames": 2, "size": 4, "max_frames": 1, "epoch": 2, "held_out_patches": 2}
    for key, bound in least.items():
        conf[key] = whole_number(conf[key], f"data.{key}", bound)
    if conf.crop % 2 or conf.size < 2 * conf.crop:
        raise InputError("data.crop must be even, and at most half of data.size.")
    if not isinstance(conf.held_out, float) or not 0 < conf.held_out <= 0.5:
        raise InputError(f"data.held_out must be above 0 and at most 0.5, not {conf.held_out!r}.")
    if not isinstance(conf.noise, int | float) or not conf.noise > 0:
        raise InputError(f"data.noise must be a number above 0, not {conf.noise!r}.")
    train, held_out = [], []
    for source in read_media(conf.path, (2 * conf.crop, conf.size), conf.max_frames):
        edge = max(int(source.shape[-1] * conf.held_out), conf.crop)
        train.append(source[..., :-edge])
        held_out.append(source[..., -edge:])
    return (
        Patches(train, conf, conf.epoch, fixed=False),
        Patches(held_out, conf, conf.held_out_patches, fixed=True),
    )
