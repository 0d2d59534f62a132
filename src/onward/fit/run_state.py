"""All that a run needs to go on: its TrainState, and the state of the loop's own parts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onward.callbacks.dispatch import Hooks
from onward.callbacks.run import Run
from onward.checkpoint.contents import Contents
from onward.checkpoint.reader import Checkpoint
from onward.data.feed import Feed
from onward.distributed import World
from onward.errors import InputError, some, warn
from onward.fit.facts import setting_of
from onward.fit.folder_start import NEW_RUN
from onward.fit.plan import Plan
from onward.fit.run_log import RunLog
from onward.fit.windows import Windows
from onward.state import sections
from onward.state.found import FoundState
from onward.state.inventory import Inventory
from onward.state.progress import Progress
from onward.state.saved_ranks import saved_rank
from onward.state.structure import Structure
from onward.step.stepper import Stepper


@dataclass(frozen=True)
class RunState:
    plan: Plan
    run: Run
    world: World
    identity: Mapping[str, Any]
    progress: Progress
    stepper: Stepper
    windows: Windows
    found: FoundState
    structure: Structure
    log: RunLog
    hooks: Hooks

    def capture(self, *, trial: bool = False) -> Contents:
        """A `trial` is one that the callbacks must not count as a save."""
        return self._capture(self.hooks.collect_states(trial=trial))

    def capture_ahead(self) -> Contents | None:
        """A trial in the middle of a step's tasks. None if a callback can't give its state yet, as
        when that is the result of the validation to come."""
        states = None
        with suppress(Exception):  # A real fault shows at the real save.
            states = self.hooks.collect_states(trial=True)
        return None if self.world.any(states is None) else self._capture(states)

    def _capture(self, callbacks: Any) -> Contents:
        own = {"callbacks": callbacks, "stream": self.progress.position}
        inventory = self.plan.inventory()
        self._require_a_way_back(inventory)
        loop = {
            "progress": self.progress.state_dict(self.log.criterion.conf),
            "stepper": self.stepper.state_dict(),
            "windows": self.windows.state_dict(),
            "added_groups": self.structure.added_groups(inventory),
            "log": self.log.state_dict(),
            "setting": setting_of(self.run),
        }
        shared = {"run": loop, "identity": self.identity}
        contents = sections.capture(inventory, self.found, self.world.rank, shared, own)
        if (best := self.log.best).step is not None:
            contents.best = {"metric": best.metric, "value": best.value, "step": best.step}
        return contents

    def _require_a_way_back(self, inventory: Inventory) -> None:
        if not (lost := self.structure.lost_at_a_resume(inventory)):
            return
        problem = (
            f"The run has added, removed or changed {some(lost)}, and the script doesn't build "
            "the model that way. A resume needs a callback that makes the same change in "
            "on_fit_start, where run.step is the resumed step."
        )
        # At the run's end, a refusal would only lose its result.
        if self.progress.reason is None and not self.hooks.is_overridden_by_user("on_fit_start"):
            raise InputError(f"Step {self.run.step} can't be saved. {problem}")
        warn(problem)
        self.structure.accept(inventory)

    def restore(self, checkpoint: Checkpoint, loop: Mapping[str, Any], feed: Feed) -> None:
        """`loop` is the checkpoint's section "run"."""
        state, rank = self.run.state, saved_rank(checkpoint, self.world)
        in_place = 0 < state.step == checkpoint.manifest.step  # a second fit() in this process
        restore = sections.Restore(checkpoint, self.world, self.plan.inventory)
        restore.prune(state)
        self.structure.add_groups(self.plan.inventory(), loop["added_groups"])
        restore.order_optimizers()
        restore.check(NEW_RUN)
        position = checkpoint.read("stream", rank=rank)
        feed.check_position(position)
        restore.load(self.found, switches=not in_place)
        self.progress.start(position)
        self.stepper.load_state_dict(loop["stepper"], in_place=in_place)
        self.windows.load_state_dict(loop["windows"])
        self.log.load_state_dict(loop["log"])
        self.hooks.load_states(checkpoint.read("callbacks", rank=rank))
        self.structure.accept(self.plan.inventory())

    def check_late_parts(self) -> None:
        if self.found.awaits_late_parts and self.progress.examples_since_start:
            self.found.check_late_parts(self.plan.inventory())
