"""Where a run stands, and whether it is over. Nothing else changes that."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Protocol

from onward.conf import Cadence, StopCriterionConf, TrainingConf
from onward.data.batching import StepData
from onward.metrics.scalars import Scalar
from onward.state.train_state import TrainState


class StepResult:
    """What is known of a step at once, over all ranks."""

    updated = False
    skipped = False
    """Whether an update was left out on purpose: by a callback, or for `skip_steps`."""
    weight: Scalar = 0
    images = videos = 0


class PendingUpdate(Protocol):
    """What `on_before_update` may ask about the step, over all ranks. On a GPU, asking waits."""

    @property
    def name(self) -> str:
        """The optimizer's key, where several take turns. Otherwise it is ""."""

    @property
    def loss(self) -> float:
        """The weighted mean."""

    @property
    def gradient_norm(self) -> float:
        """The 2-norm of `.grad` as it is now. With a sharded model, every rank must ask."""


class Progress:
    """Callbacks see this through `Run`, which describes the attributes that it shares."""

    def __init__(
        self,
        state: TrainState,
        max_steps: int,
        conf: TrainingConf | None = None,
        steps_per_epoch: int | None = None,
        steps_for: Callable[[int], int | None] = lambda epochs: None,
    ) -> None:
        """`conf` is asked for `max_epochs` after each step: a callback may change a stream's.
        `steps_for(epochs)` is the length of a run of that many epochs, if the data can tell."""
        self._state, self._conf, self.steps_per_epoch = state, conf, steps_per_epoch
        self.max_steps: int | None = max_steps
        if self._max_epochs is not None:
            steps = steps_for(self._max_epochs)
            self.max_steps = None if steps is None else max(steps, 1)
        self._resumed: tuple[Mapping[str, Any], StopCriterionConf] | None = None
        self.epoch, self.ends_epoch, self.updated = 0, False, False
        self.examples = 0
        self._weight: Scalar = 0
        self.pending_update: PendingUpdate | None = None
        self.validation_set = ""
        self.data_origin: Any = None
        """Where a fork's data began. With it, anyone can load a step's examples again."""
        self.examples_since_start = 0
        self.position: Any = None
        """Where a stream or a batch sampler stands."""
        self.reason: str | None = None
        """Why the run is over, if it is."""
        self.stopped_by: str | None = None
        """Once the run has stopped early: "stop_criterion" or "callback"."""
        self.tasks_done: list[str] | None = None
        """While the tasks after a step are under way, those that it has had. A run that must leave
        during a validation is saved in that state."""
        self._clock = time.perf_counter()

    @property
    def weight(self) -> Scalar:
        """A copy, since a tensor may lie in the buffer of scalars that the log is made from."""
        return self._weight + 0

    @property
    def _max_epochs(self) -> int | None:
        return None if self._conf is None else self._conf.max_epochs

    def start(self, position: Any) -> None:
        """Call this once the configs have what the callbacks had changed in them."""
        self.position = position
        if self._resumed is None:
            self._find_reason()
        else:
            self._find_saved_reason(*self._resumed)

    def _find_saved_reason(self, saved: Mapping[str, Any], stop: StopCriterionConf) -> None:
        # Changing the criterion is how one asks for more.
        relaxed = saved["stopped_by"] == "stop_criterion" and saved["stop_conf"] != asdict(stop)
        self.stopped_by = None if relaxed else saved["stopped_by"]
        self._find_reason()
        # A limit that a callback lowered after the step counts from the next step on.
        if self.max_steps is None and saved.get("goes_on_under", 0) == self._max_epochs:
            self.reason = None

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def begin(self, data: StepData) -> None:
        self.epoch, self.examples = data.epoch, data.examples

    @contextmanager
    def looking_at(self, data: StepData) -> Iterator[None]:
        """For loading a step before it begins. A dataset may ask the run for its epoch."""
        before = self.epoch, self.examples
        self.begin(data)
        try:
            yield
        finally:
            self.epoch, self.examples = before

    def advance(self, data: StepData, result: StepResult) -> None:
        started, self._clock = self._clock, time.perf_counter()
        self._state.record.add(
            iterations=result.updated,
            images=result.images,
            videos=result.videos,
            seconds=self._clock - started,
        )
        self._state.step += 1
        self.position, self.ends_epoch = data.position, data.ends_epoch
        self.updated, self._weight = result.updated, result.weight
        self.examples_since_start += data.examples
        self._find_reason()

    def stop(self, by: str) -> None:
        """End the run early, unless it is over anyway."""
        if self.reason is None:
            self.stopped_by = by
            self._find_reason()

    def _find_reason(self) -> None:
        if self.max_steps is None:  # The epochs couldn't be counted in advance.
            complete = self.epoch + self.ends_epoch >= (self._max_epochs or 0)
        else:
            complete = self._state.step >= self.max_steps
        self.reason = self.stopped_by
        if complete and self.reason is None:
            self.reason = "max_epochs" if self._max_epochs else "max_steps"

    @property
    def is_idle(self) -> bool:
        """Whether the run is over, and its last step has had its tasks."""
        return self.reason is not None and self.tasks_done is None

    def is_due(self, cadence: Cadence) -> bool:
        step = self._state.step
        if step == 0 or self.reason is not None:
            return step > 0
        return self.ends_epoch if isinstance(cadence, str) else step % cadence == 0

    def begin_tasks(self) -> list[str]:
        """The tasks that the step has had, for the caller to add to."""
        self.tasks_done = self.tasks_done or []
        return self.tasks_done

    def end_tasks(self) -> None:
        self.tasks_done = None

    @contextmanager
    def validating_on(self, name: str) -> Iterator[None]:
        self.validation_set = name
        try:
            yield
        finally:
            self.validation_set = ""

    @contextmanager
    def showing_batch(self, examples: int, weight: Scalar) -> Iterator[None]:
        """For the length of the block, a validation's batch stands in for the step."""
        of_step, self.examples, self._weight = (self.examples, self._weight), examples, weight
        try:
            yield
        finally:
            self.examples, self._weight = of_step

    def state_dict(self, stop: StopCriterionConf) -> dict[str, Any]:
        return {
            "stop_conf": asdict(stop),
            "max_steps": self.max_steps,
            "epoch": self.epoch,
            "ends_epoch": self.ends_epoch,
            "stopped_by": self.stopped_by,
            "unfinished": self.tasks_done is not None,
            "done": self.tasks_done or [],
            "goes_on_under": self._max_epochs if self.reason is None else 0,
        }

    @contextmanager
    def resuming(
        self, step: int, saved: Mapping[str, Any], stop: StopCriterionConf
    ) -> Iterator[None]:
        """Take up what was saved at `step`. The block sees that step already, but afterwards the
        state has its own again, as it must if its checkpoint is then refused."""
        self.epoch, self.ends_epoch = saved["epoch"], saved["ends_epoch"]
        self.tasks_done = saved["done"] if saved["unfinished"] else None
        own, self._state.step, self._resumed = self._state.step, step, (saved, stop)
        self._find_saved_reason(saved, stop)
        try:
            yield
        finally:
            self._state.step = own
