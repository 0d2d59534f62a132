"""Handwritten digits (Alpaydin and Kaynak's 8×8 images, as scikit-learn ships them)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from onward import Data, Job, TrainState
from onward.callbacks import CosineSchedule
from onward.errors import needs_extra

with needs_extra("recipes"):
    from sklearn.datasets import load_digits


def load(held_out: float) -> tuple[TensorDataset, TensorDataset]:
    pixels, classes = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    labels = torch.tensor(classes)
    # The split has a generator of its own, so that every seed is scored on the same digits.
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    cut = round(len(order) * held_out)
    train, validation = order[cut:], order[:cut]
    return (
        TensorDataset(images[train], labels[train]),
        TensorDataset(images[validation], labels[validation]),
    )


class Augment:
    """Collates a batch, then shifts each image a little and adds noise."""

    def __init__(self, shift: float, noise: float) -> None:
        self.shift, self.noise = shift, noise

    def __call__(self, examples: list[Any]) -> tuple[Tensor, Tensor]:
        images, labels = default_collate(examples)
        moves = torch.eye(2, 3).repeat(len(images), 1, 1)
        moves[:, :, 2].uniform_(-self.shift / 4, self.shift / 4)  # the grid spans 8 pixels as ±1
        grid = F.affine_grid(moves, images.shape, align_corners=False)
        shifted = F.grid_sample(images, grid, align_corners=False)
        return shifted + self.noise * torch.randn_like(shifted), labels


class DigitNet(nn.Sequential):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(2 * width * 16, 10),
        )


def loss_fn(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
    images, labels = batch
    logits = model(images)
    return {
        "loss": F.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
        "num_images": len(images),
    }


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    train, validation = load(config.data.held_out)
    model = place(DigitNet(**config.model))
    return Job(
        TrainState(model, torch.optim.AdamW(model.parameters(), **config.optimizer)),
        loss_fn,
        Data(train, collate_fn=Augment(config.data.shift, config.data.noise)),
        validation=validation,
        callbacks=[CosineSchedule(min_lr=0, warmup_steps=50)],
    )
