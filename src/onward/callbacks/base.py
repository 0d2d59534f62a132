"""The hooks that a callback may override."""

from collections.abc import Mapping
from typing import Any

from onward.callbacks.run import Run


class Callback:
    """The base class of callbacks. Override the hooks that you need; the others cost nothing.

    Hooks run on every rank, with the global generators seeded alike. A callback whose attributes
    matter to the run saves them in `on_checkpoint_save`, and takes them back in
    `on_checkpoint_load`.
    """

    def on_fit_start(self, run: Run) -> None:
        """First, at every start. On a resume, `run.step` is already the resumed step, and the state
        is restored after this hook."""

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        """On a resume, with what this callback put into `checkpoint` when it was saved."""

    def on_batch_start(self, run: Run) -> None:
        """Once a step, before its examples are loaded."""

    def on_before_update(self, run: Run) -> None:
        """With the whole step's gradient in `.grad`, unscaled and not yet clipped. The hook may
        change it, or leave the update out with `run.skip()`."""

    def on_step_end(self, run: Run) -> None:
        """After the update, while the gradients are still there."""

    def on_epoch_end(self, run: Run) -> None:
        """After `on_step_end` of an epoch's last step."""

    def on_validation_start(self, run: Run) -> None:
        """Before each validation set. Reset sums here: a signal may cut a validation short."""

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        """After each of this rank's validation batches, with the loss function's "outputs"."""

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        """After each set, with its figures over all ranks. What you add to `metrics` is logged."""

    def on_log(self, run: Run, values: Mapping[str, float]) -> None:
        """With newly logged values, which are the same on every rank."""

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        """At each save. Put this callback's state into `checkpoint`, a dict of its own."""

    def on_fit_end(self, run: Run) -> None:
        """When the run has finished or stopped early; not when it is interrupted or fails."""
