"""All that a run needs to go on: its TrainState, and the state of the loop's own parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onward.callbacks.dispatch import Hooks
from onward.callbacks.run import Run
from onward.checkpoint.contents import Contents
from onward.checkpoint.reader import Checkpoint
from onward.data.feed import Feed
from onward.distributed import World
from onward.fit.facts import setting_of
from onward.fit.folder_start import NEW_RUN
from onward.fit.run_log import RunLog
from onward.fit.windows import Windows
from onward.state import sections
from onward.state.progress import Progress
from onward.state.switches import CallbackChanges
from onward.step.stepper import Stepper


@dataclass(frozen=True)
class RunState:
    run: Run
    world: World
    identity: Mapping[str, Any]
    progress: Progress
    stepper: Stepper
    windows: Windows
    callback_changes: CallbackChanges
    log: RunLog
    hooks: Hooks

    def capture(self, *, trial: bool = False) -> Contents:
        """A `trial` only finds out whether the state can be saved."""
        self.stepper.raise_if_nonfinite()
        own = {
            "callbacks": self.hooks.collect_states(trial=trial),
            "stream": self.progress.position,
        }
        loop = {
            "progress": self.progress.state_dict(self.log.criterion.conf),
            "stepper": self.stepper.state_dict(),
            "windows": self.windows.state_dict(),
            "callback_changes": self.callback_changes.state_dict(),
            "log": self.log.state_dict(),
            "setting": setting_of(self.run),
        }
        shared = {"run": loop, "identity": self.identity}
        contents = sections.capture(self.run.state, self.world.rank, shared, own)
        if (best := self.log.best).step is not None:
            contents.best = {"metric": best.metric, "value": best.value, "step": best.step}
        return contents

    def restore(self, checkpoint: Checkpoint, loop: Mapping[str, Any], feed: Feed) -> None:
        """`loop` is the checkpoint's section "run"."""
        state, rank = self.run.state, sections.saved_rank(checkpoint, self.world)
        in_place = 0 < state.step == checkpoint.manifest.step  # a second fit() in this process
        self.callback_changes.load_state_dict(loop["callback_changes"], apply=not in_place)
        sections.check_model(state, checkpoint, NEW_RUN)
        position = checkpoint.read("stream", rank=rank)
        feed.check_position(position)
        sections.restore(state, checkpoint, self.world)
        self.progress.start(position)
        self.stepper.load_state_dict(loop["stepper"], in_place=in_place)
        self.windows.load_state_dict(loop["windows"])
        self.log.load_state_dict(loop["log"])
        self.hooks.load_states(checkpoint.read("callbacks", rank=rank))
