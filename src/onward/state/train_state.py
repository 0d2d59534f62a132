"""TrainState: everything that training changes."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.checkpoint.manifest import MANIFEST, is_data_file, state_file
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.shared_check import locate_together
from onward.checkpoint.writer import write_checkpoint
from onward.checks import whole_number
from onward.distributed import World
from onward.errors import InputError, warn
from onward.files import surviving
from onward.location import as_path
from onward.state import sections
from onward.state.average import WeightAverage
from onward.state.found import FoundState
from onward.state.inventory import Inventory
from onward.state.record import Record
from onward.state.saved_ranks import note_data_ranks
from onward.torchutil.optimizers import lined_up


class TrainState:
    """A model with its optimizer, the number of steps completed, and whatever else must be saved.

    Each argument is also an attribute. The attribute `record` counts the training that went into
    the model, and `record.stats` gives that as a `TrainingStats`.

    Args:
        model: the module to train.
        optimizer: an optimizer, a list of optimizers that share one loss, or a dict of either for
            losses that take turns.
        step: the number of steps completed.
        scheduler: a scheduler that is stepped after each applied update. For several optimizers, a
            list of them, or a dict with the optimizers' keys.
        extras: further objects to save, by name. Each needs `state_dict` and `load_state_dict`.
        average: a moving average of the weights, which is updated after each applied update.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        step: int = 0,
        *,
        scheduler: Any = None,
        extras: Mapping[str, Any] | None = None,
        average: WeightAverage | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        step = whole_number(step, "step", 0, hint=" (a scheduler is passed by name: scheduler=...)")
        self.model, self.optimizer, self.step = model, optimizer, step
        self.scheduler, self.average = lined_up(scheduler, optimizer), average
        self.extras = dict(extras or {})
        self.record = Record(model)
        sections.check_parts(self)
        self._found = FoundState(Inventory(self))

    def train(self) -> None:
        """Put the model in train mode."""
        self.model.train()

    def eval(self) -> None:
        """Put the model in eval mode."""
        self.model.eval()

    def compile_model(self, **options: Any) -> None:
        """Compile the model in place, with `torch.compile`'s options. Its keys stay the same."""
        self.model.compile(**options)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint folder at `path`, replacing a checkpoint that is there.

        With several ranks, rank 0 writes. If the model is sharded, all ranks must call this.
        """
        path = as_path(path, "save_checkpoint").absolute()
        if path.exists() and not _holds_only_a_checkpoint(path):
            raise InputError(
                f"{path} holds something other than a checkpoint, so it was left alone."
            )
        sharded = sections.has_shards(self)
        if sharded or World().rank == 0:
            world = World.on_host() if sharded else World(alone=True)
            self.record.adopt_buffers()
            contents = sections.capture(Inventory(self), self._found, world.rank)
            if sharded:
                note_data_ranks(contents)
            write_checkpoint(path, contents, world, sections.nonfinite_buffers(self, contents))

    def restore_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Restore all of this state from a checkpoint, or from a run folder's newest.

        If `path` doesn't exist, this warns and changes nothing. Call it on every rank.
        """
        path = as_path(path, "restore_checkpoint")
        world = World.on_host()
        world.any(False)  # Rank 0 may still be writing it.
        if world.any(absent := not surviving(path).exists()):
            world = World(alone=True)  # Each rank may have been given a path of its own.
        if absent:
            warn(f"There is no checkpoint at {path}, so nothing was restored.")
            return
        device = next((p.device for p in self.model.parameters()), torch.device("cpu"))
        checkpoint = Checkpoint(locate_together(path, world), device)
        restore = sections.Restore(checkpoint, World(), partial(Inventory, self))
        restore.prune(self)
        restore.order_optimizers()
        restore.check("Build the model as it was when it was saved.")
        restore.load(self._found)
        sections.restore_schedulers(self, checkpoint)


def _holds_only_a_checkpoint(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = {entry.name for entry in path.iterdir()}
    return not names or (
        state_file(0, "json") in names and all(map(is_data_file, names - {MANIFEST}))
    )
