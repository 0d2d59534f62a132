"""One denoiser for images and clips, whose weights record how many of each went into them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward import Data, Job, TrainState, WeightTrainingStat
from onward.callbacks import CosineSchedule, MetricCallback, PerformanceCallback
from onward.recipes.video.data import Batch, collate, load
from onward.recipes.video.scores import PSNR, Baselines

__all__ = ["build"]


class Block(nn.Module):
    """A convolution over space, then one over time that stops at the ends of a clip."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.space = nn.Conv2d(width, width, 3, padding=1)
        self.time = nn.Conv2d(3 * width, width, 1)

    def forward(self, features: Tensor, starts: Tensor) -> Tensor:
        now, first = F.relu(self.space(features)), starts[:, None, None, None]
        before = now.roll(1, 0) * ~first
        after = now.roll(-1, 0) * ~first.roll(-1, 0)
        change: Tensor = self.time(torch.cat([before, now, after], 1))
        return features + change


class Denoiser(WeightTrainingStat):
    """Predicts a correction to each frame, working at half the resolution."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, width, 3, padding=1))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.leave = nn.Sequential(nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, frames: Tensor, starts: Tensor) -> Tensor:
        """frames is [N, 3, H, W] in 0..1, with even sides. `starts` marks each clip's first."""
        features = self.enter(4 * (frames - 0.5))
        for block in self.blocks:
            features = block(features, starts)
        correction: Tensor = self.leave(features)
        return frames + correction / 10


def loss_fn(model: nn.Module, batch: Batch) -> dict[str, Any]:
    errors = (model(batch.noisy, batch.starts) - batch.clean).square().mean((1, 2, 3))
    alone = batch.starts & batch.starts.roll(-1)
    return {
        "loss": errors.mean(),
        "weight": len(errors),
        "num_images": batch.images,
        "num_videos": batch.clips,
        "outputs": {"images": errors[alone], "clips": errors[~alone]},
    }


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    train, validation = load(config.data)
    model = place(Denoiser(**config.model))
    return Job(
        TrainState(model, torch.optim.AdamW(model.parameters(), **config.optimizer)),
        loss_fn,
        Data(train, collate_fn=collate),
        validation=Data(validation, collate_fn=collate),
        callbacks=[
            CosineSchedule(**config.schedule),
            MetricCallback(PSNR(), "psnr", mode="max"),
            Baselines(validation),
            PerformanceCallback(),
        ],
    )
