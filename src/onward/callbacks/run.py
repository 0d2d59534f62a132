"""The view of a run that callbacks get."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onward.callbacks.histograms import count_shard, count_values
from onward.callbacks.images import encode_image
from onward.callbacks.inbox import Inbox
from onward.conf import Cadence, TrainingConf
from onward.distributed import World, is_sharded
from onward.errors import InputError, warn
from onward.files import replace_file
from onward.metrics.scalars import Scalar, as_scalar
from onward.runfolder.folder import RunFolder
from onward.runfolder.media import Media, check_name
from onward.state.progress import PendingUpdate, Progress
from onward.state.train_state import TrainState

MAX_TEXT_CHARACTERS = 2**24


class Run:
    """What a callback may know about the run and ask of it. Every hook gets it as `run`.

    Attributes:
        state: the `TrainState`, with the model and the optimizer.
        conf: the `TrainingConf`. A callback may change some of its keys, such as the cadences.
        device: the device that this rank trains on.
        run_dir: the run folder, or None. For a run in object storage, its local working folder.
        rank: this process's rank, counted from 0.
        world_size: the number of ranks.
    """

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
        """The run's length in steps. None if it is given in epochs of unknown length."""
        return self._progress.max_steps

    @property
    def steps_per_epoch(self) -> int | None:
        """The number of steps in an epoch. None unless all epochs are known to have the same."""
        return self._progress.steps_per_epoch

    @property
    def epoch(self) -> int:
        """The epoch that this step belongs to, counted from 0."""
        return self._progress.epoch

    @property
    def examples(self) -> int:
        """The number of examples in this step, over all ranks, or in a validation step's batch."""
        return self._progress.examples

    @property
    def weight(self) -> Scalar:
        """The total "weight" of the `examples`, such as their tokens. It may be a GPU's tensor."""
        return self._progress.weight

    @property
    def updated(self) -> bool:
        """Whether the step's update was applied."""
        return self._progress.updated

    @property
    def update(self) -> PendingUpdate:
        """The update that is about to be made. Only `on_before_update` has one.

        Its `loss` is the step's mean and its `gradient_norm` the 2-norm of `.grad`, both over all
        ranks. Its `name` is the loss's key, where there are several.
        """
        if (update := self._progress.pending_update) is None:
            raise InputError("run.update exists only in on_before_update.")
        return update

    @property
    def validation_set(self) -> str:
        """In the validation hooks, the name of the set. A lone one has the name ""."""
        return self._progress.validation_set

    @property
    def ends_epoch(self) -> bool:
        """Whether the step just completed was the last of its epoch."""
        return self._progress.ends_epoch

    @property
    def is_last_step(self) -> bool:
        """Whether the run ends with the step just completed."""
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
        given = {values: value} if isinstance(values, str) else values or {}
        for key, number in {**given, **named}.items():
            if not isinstance(key, str) or key == "step":
                raise InputError(f'A logged key is any string but "step", not {key!r}.')
            if is_sharded(number) and any(kind.is_partial() for kind in number.placements):
                warn(
                    f"The logged value {key!r} covers only this rank's part of a sharded tensor. "
                    "For the whole, call .full_tensor() on every rank, and log that."
                )
            self._inbox.logged[key] = as_scalar(number, f"The logged value {key!r}")

    def log_image(self, name: str, image: Any) -> None:
        """Add an image to this step, as `results/images/NAME/step-NNNNNNNNN.png`.

        It is a PIL image, a matplotlib figure, or a tensor or an array: H×W, C×H×W, H×W×C, or a
        batch, which becomes a grid. Floats from 0 to 1 and integers from 0 to 255 keep their
        brightness, and any other range is stretched. Rank 0's image is the one that is kept.

        Images, texts and histograms reach the loggers with the step's numbers, and a resume
        rewinds them with the log.
        """
        check_name("image", name)
        content = encode_image(image, f"The image {name!r}")
        self._inbox.logged["image", name] = Media("image", name, content)

    def log_text(self, name: str, text: str) -> None:
        """Add rank 0's text to this step, as `results/texts/NAME/step-NNNNNNNNN.txt`."""
        check_name("text", name)
        if not isinstance(text, str):
            raise InputError(f"The text {name!r} must be a str, not {type(text).__name__}.")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"The text {name!r} has more than {MAX_TEXT_CHARACTERS:,} characters, the limit."
            )
        content = text.encode(errors="backslashreplace")
        self._inbox.logged["text", name] = Media("text", name, content)

    def log_histogram(self, name: str, values: Any) -> None:
        """Add a histogram to this step, as `results/histograms/NAME/step-NNNNNNNNN.json`.

        `values` is a tensor, an array or a list, of any shape. Rank 0's are counted, or all of a
        sharded tensor's, which every rank must then log.
        """
        check_name("histogram", name)
        what = f"The histogram {name!r}"
        if is_sharded(values):
            self._inbox.logged["histogram", name] = count_shard(name, values, what)
        else:
            content = count_values(values, what).histogram().encode()
            self._inbox.logged["histogram", name] = Media("histogram", name, content)

    def write_result(self, name: str, content: str | bytes) -> Path | None:
        """Write a file for this step: `samples.txt` becomes `results/samples/step-NNNNNNNNN.txt`.

        It appears whole or not at all, and a resume rewinds it with the log. Only rank 0 writes,
        and only with a run folder. Returns the path, or None if nothing was written.
        """
        if not isinstance(content, str | bytes):
            raise InputError(f"The result {name!r} must be str or bytes, not {type(content)}.")
        if self.run_dir is None or self.rank != 0:
            return None
        path = RunFolder(self.run_dir).result_path(name, self.step)
        replace_file(path, [content.encode() if isinstance(content, str) else content])
        return path

    def skip(self) -> None:
        """In `on_before_update`, leave this step's update out, on every rank. Its examples are used
        up all the same."""
        if self._progress.pending_update is None:
            raise InputError("run.skip() works only in on_before_update.")
        self._inbox.skip_requested = True

    def stop(self) -> None:
        """End the run for good after this step, on every rank."""
        self._inbox.stop_requested = True


def data_origin(run: Run) -> Any:
    """Where a fork's data began, for those of Onward's callbacks that load examples again."""
    return run._progress.data_origin
