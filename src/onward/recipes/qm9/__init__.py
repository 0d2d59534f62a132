"""Molecular properties from geometry, on QM9 (Ramakrishnan, Dral, Rupp and von Lilienfeld)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from onward import Callback, Data, Job, TrainState
from onward.callbacks import CosineSchedule, MetricCallback, PerformanceCallback
from onward.metrics import MeanAbsoluteError
from onward.recipes.qm9.data import load
from onward.recipes.qm9.model import EquivariantAttention
from onward.recipes.qm9.molecules import Molecule
from onward.recipes.qm9.muon import Muon


def collate(molecules: list[Molecule]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        pad_sequence([torch.from_numpy(m.z) for m in molecules], batch_first=True),
        pad_sequence([torch.from_numpy(m.positions) for m in molecules], batch_first=True),
        torch.tensor([m.target for m in molecules], dtype=torch.float64),
    )


class Standardise(Callback):
    """Fits the model's offset and scale to the training split. As a hook this comes after
    `init_from`, whose weights may be for another property."""

    def __init__(self, train: list[Molecule]) -> None:
        self.z, _, self.targets = collate(train)

    def on_fit_start(self, run: Any) -> None:
        run.state.model.standardise(self.z, self.targets)


def loss_fn(model: Any, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Any]:
    z, positions, target = batch
    prediction = model(z, positions)
    loss = (prediction - target).abs().mean() / model.scale
    return {"loss": loss.float(), "outputs": (prediction, target)}


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    model = place(EquivariantAttention(**config.model))
    train, validation = load(config.data)
    return Job(
        TrainState(model, Muon(model.parameters(), **config.optimizer)),
        loss_fn,
        Data(train, collate_fn=collate),
        validation=Data(validation, collate_fn=collate),
        callbacks=[
            Standardise(train),
            CosineSchedule(**config.schedule),
            MetricCallback(MeanAbsoluteError(), "mae"),
            PerformanceCallback(),
        ],
    )
