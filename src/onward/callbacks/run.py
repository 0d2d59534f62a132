"""The view of a run that callbacks get, and the inbox for what they ask of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onward.conf import Cadence, TrainingConf
from onward.distributed import World
from onward.errors import InputError
from onward.files import replace_file
from onward.metrics.scalars import Scalar, as_scalar
from onward.runfolder.folder import RunFolder
from onward.state.progress import PendingUpdate, Progress
from onward.state.train_state import TrainState


class Inbox:
    """What this rank's callbacks have asked for, until the loop takes it."""

    def __init__(self) -> None:
        self.logged: dict[str, Scalar] = {}
        self.stop_requested = False
        self.may_skip = self.skip_requested = False
        """Whether the step's update is still to come, and whether it is to be left out."""

    def take(self, world: World) -> tuple[dict[str, float], bool]:
        """What all ranks logged since the last call, and whether any has asked to stop. Where they
        agree on a value, it is exact."""
        mine, self.logged = self.logged, {}
        read = {key: v.item() if torch.is_tensor(v) else v for key, v in mine.items()}
        everyone = world.gather((read, self.stop_requested))
        by_key: dict[str, list[float]] = {}
        for logged, _ in everyone:
            for key, value in logged.items():
                by_key.setdefault(key, []).append(value)
        means = {
            key: values[0] if len(set(values)) == 1 else sum(values) / len(values)
            for key, values in by_key.items()
        }
        return means, any(stop for _, stop in everyone)


class Run:
    """What a callback may know about the run and ask of it. The attributes are for reading."""

    def __init__(
        self,
        state: TrainState,
        conf: TrainingConf,
        device: torch.device,
        world: World,
        run_dir: Path | None,
        progress: Progress,
        inbox: Inbox,
    ) -> None:
        self.state, self.conf, self.device, self.run_dir = state, conf, device, run_dir
        self.rank, self.world_size = world.rank, world.size
        self._progress, self._inbox = progress, inbox

    @property
    def step(self) -> int:
        """The number of steps completed."""
        return self.state.step

    @property
    def max_steps(self) -> int | None:
        """None when a stream is trained on for `max_epochs`."""
        return self._progress.max_steps

    @property
    def steps_per_epoch(self) -> int | None:
        """None for a stream."""
        return self._progress.steps_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch that this step belongs to, counted from 0."""
        return self._progress.epoch

    @property
    def examples(self) -> int:
        """In this step, over all ranks; in `on_validation_step`, in that batch."""
        return self._progress.examples

    @property
    def weight(self) -> Scalar:
        """Their total "weight", such as their tokens. It may be a tensor on the GPU."""
        return self._progress.weight

    @property
    def updated(self) -> bool:
        """Whether the step's update was applied."""
        return self._progress.updated

    @property
    def update(self) -> PendingUpdate:
        """The update that is about to be made. Only `on_before_update` has one."""
        if (update := self._progress.pending_update) is None:
            raise InputError("run.update exists only in on_before_update.")
        return update

    @property
    def validation_set(self) -> str:
        """In the validation hooks, the name of the set. A lone one has the name ""."""
        return self._progress.validation_set

    @property
    def ends_epoch(self) -> bool:
        return self._progress.ends_epoch

    @property
    def is_last_step(self) -> bool:
        return self._progress.reason is not None

    def due(self, cadence: Cadence) -> bool:
        """Whether something with this cadence is due after the step just completed."""
        return self._progress.is_due(cadence)

    def log(
        self, values: Mapping[str, Any] | str | None = None, value: Any = None, /, **named: Any
    ) -> None:
        """Add numbers to this step's line: `log({"a/b": 1})`, `log("a/b", 1)` or `log(b=1)`.

        A key that several ranks log becomes the mean of their values.
        """
        given = {values: value} if isinstance(values, str) else {**(values or {}), **named}
        for key, number in given.items():
            if not isinstance(key, str) or key == "step":
                raise InputError(f'A logged key is any string but "step", not {key!r}.')
            self._inbox.logged[key] = as_scalar(number, f"The logged value {key!r}")

    def write_result(self, name: str, content: str | bytes) -> Path | None:
        """Write a file for this step: "samples.txt" becomes results/samples/step-NNNNNNNNN.txt.

        It appears whole or not at all, and a resume rewinds it with the log. Only rank 0 writes,
        and only with a run folder. It gets the path, and otherwise the result is None.
        """
        if not isinstance(content, str | bytes):
            raise InputError(f"The result {name!r} must be str or bytes, not {type(content)}.")
        if self.run_dir is None or self.rank != 0:
            return None
        path = RunFolder(self.run_dir).result_path(name, self.step)
        replace_file(path, [content.encode() if isinstance(content, str) else content])
        return path

    def skip(self) -> None:
        """Leave this step's update out, on every rank. Its examples are used up all the same."""
        if not self._inbox.may_skip:
            raise InputError(
                "run.skip() works in on_before_update and on_batch_start, before the update."
            )
        self._inbox.skip_requested = True

    def stop(self) -> None:
        """End the run for good after this step, on every rank."""
        self._inbox.stop_requested = True
