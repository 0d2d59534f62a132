"""Starting a new run from another's checkpoint.

A fork resumes from its parent's checkpoint as that would be if the parent had had the fork's data.
Then it saves at once, and from there on it is a run like any other.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from onward.callbacks.scheduler import LRSchedulerCallback
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.shared_check import locate_together
from onward.checkpoint.store import locate
from onward.data.feed import open_feed
from onward.distributed import World
from onward.distributed.mesh import data_world
from onward.errors import CheckpointError, shown
from onward.fit.facts import (
    OPTIONAL,
    changes_between,
    changes_of_setting,
    identity_of,
    saved_setting,
    setting_of,
)
from onward.fit.fork_source import run_of
from onward.fit.next_data import NextData
from onward.fit.plan import Plan
from onward.fit.run_state import RunState
from onward.location import Url
from onward.runfolder.folder import RunFolder
from onward.runfolder.inheritance import copy_history
from onward.runfolder.lineage import Fork as Branching
from onward.runfolder.lineage import read_lineage, write_lineage
from onward.stand_ins import bring
from onward.state.saved_ranks import saved_rank
from onward.state.schedule import keeping_settings
from onward.state.sections import Restore, savers_for
from onward.torchutil.optimizers import by_name
from onward.weights import foreign


class _Adapted(Checkpoint):
    """A checkpoint in which some sections read differently."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        self.replaced: dict[str, Any] = {}

    def read(self, section: str, **options: Any) -> Any:
        return (
            self.replaced[section] if section in self.replaced else super().read(section, **options)
        )


class Fork:
    """Every rank makes one, and calls its methods in their order here."""

    def __init__(self, plan: Plan, source: Path, world: World) -> None:
        """A source that is no run of Onward's is loaded at once, and `checkpoint` is then None."""
        self._plan, self._world, self._source = plan, world, source
        self.checkpoint: Checkpoint | None = None
        self._parent: RunFolder | None = None
        self._changes: list[str] = []
        self._same_next_batch = False
        self._say: Callable[[str], None] | None = None
        if foreign.is_foreign(source):
            taken = foreign.take_over(plan.state, source)
            self._changes += [f"Changed: {change}." for change in taken.changes]
            self._leave_behind(*taken.left_behind)
        else:
            self._open(source)
        self._step = plan.state.step if self.checkpoint is None else self.checkpoint.manifest.step
        self._parent_name = shown(self._source if self._parent is None else self._parent.path)
        ancestors = read_lineage(self._parent.path) if self._parent else list[Branching]()
        # The parent's best checkpoint may be older than the parent itself.
        self._ancestors = [branching for branching in ancestors if branching.step <= self._step]

    def _open(self, source: Path) -> None:
        if source.is_file():
            raise CheckpointError(
                f"{source} has no optimizer and no step to go on with. Give fork_from a run or one "
                "of its checkpoints, or start from these weights with init_from."
            )
        world = self._world
        if isinstance(self._plan.fork_from, Url):  # Each rank has a copy of its own.
            found, first_source = world.on_first(lambda: (locate(source), source))
            self._source = Path(os.path.normpath(source / os.path.relpath(found, first_source)))
        else:
            self._source = locate_together(world.on_first(lambda: source), world)
        checkpoint = _Adapted(self._source, self._plan.device)
        # A rank that merges the metrics reads what every rank saved.
        needed = savers_for(self._plan.state, checkpoint, world)
        checkpoint.hold_open(needed if data_world().rank else None)
        if "run" in checkpoint.sections():
            self.checkpoint, self._parent = checkpoint, run_of(self._source)
            self._adapt(checkpoint)
        else:
            self._take_state_alone(checkpoint)

    def _take_state_alone(self, checkpoint: Checkpoint) -> None:
        """The script's rates apply, since save_checkpoint() doesn't note how its own were built."""
        state = self._plan.state
        # Before the settings are noted, since it may put the groups in another order.
        Restore(checkpoint, self._world, self._plan.inventory).order_optimizers()
        with keeping_settings(by_name(state.optimizer).values(), by_name(state.scheduler).values()):
            state.restore_checkpoint(self._source)
        self._leave_behind(
            "the data position, the callbacks' states and the log, which a TrainState doesn't hold",
            "the saved rates and schedules, since the script's apply",
        )

    def _leave_behind(self, *parts: str) -> None:
        self._changes += [f"Not brought along: {part}." for part in parts]

    def _adapt(self, checkpoint: _Adapted) -> None:
        plan, step, loop = self._plan, checkpoint.manifest.step, checkpoint.read("run")
        saved = checkpoint.read("identity")
        position = checkpoint.read("stream", rank=saved_rank(checkpoint, self._world))
        batching = replace(plan.batching(), orders_as_given="orders_as_given" in saved)
        feed = open_feed(plan.data, batching)
        before, now = _without_origin(saved), identity_of(batching, feed)
        self._same_next_batch, origin = before == now, saved.get("origin")
        parent = {**saved, "batch_size": loop["setting"]["batch_size"]}
        goes_on = feed.has_the_examples_of(parent, step)
        if before != now or not goes_on:
            origin, self._same_next_batch = feed.origin_of_fork(parent, step, position), False
        both = (before.keys() & now.keys()) | {*OPTIONAL}
        differences = changes_between(
            *({k: it[k] for k in it if k in both} for it in (before, now))
        )
        self._changes += map(_as_sentence, differences)
        if not goes_on:
            self._changes.append("The data is new, and begins with its first example.")
            self._note_best_so_far(loop["log"])
            checkpoint.replaced["stream"] = None
            if plan.data.is_stream:  # Its epochs count from its own start.
                loop["progress"] |= {"epoch": 0, "ends_epoch": False}
        if loop["progress"]["stopped_by"] == "callback":  # That was meant for the parent.
            loop["progress"]["stopped_by"] = None
        identity = identity_of(replace(batching, origin=origin), feed)
        checkpoint.replaced |= {"identity": identity, "run": loop}

    def _note_best_so_far(self, log: Mapping[str, Any]) -> None:
        """Scores on other data can't be compared, and nothing shows whether validation's is."""
        saved = (log["best"], log["criterion"]["best"])
        watched = (self._plan.conf.best_metric, self._plan.stop.metric)
        kept = {b["metric"] for b in saved if b["step"] is not None and b["metric"] in watched}
        for metric in sorted(kept):
            self._changes.append(
                f"The parent's best {metric} is still the one to beat. If it is measured on other "
                "data now, give it another name."
            )

    def bring_schedules_along(self, run_state: RunState) -> None:
        """Call this once the state is restored. A schedule counts from the first run's start."""
        run, checkpoint, schedules = run_state.run, self.checkpoint, run_state.stepper.schedules()
        saved = {} if checkpoint is None else checkpoint.read("callbacks")
        for schedule in schedules:
            if checkpoint is not None:
                schedule.follow_its_function()
            else:
                schedule.catch_up(run.step)
        callbacks, scheduled = run_state.hooks.named(), []
        for name, callback in callbacks.items():
            if isinstance(callback, LRSchedulerCallback):
                scheduled += callback.join_fork(run, schedules[0].steps, saved.get(name))
        # The rate that a scheduling callback has left behind goes with it.
        if any("schedule" in saved[name] for name in saved.keys() - callbacks.keys()):
            for schedule in schedules:
                if schedule.optimizer not in scheduled:
                    schedule.catch_up(schedule.steps)

    def note_changes(self, run_state: RunState, announced: list[str], next_data: NextData) -> None:
        """`announced` is what a resume would have warned of."""
        run, checkpoint = run_state.run, self.checkpoint
        self._changes += announced
        if checkpoint is None:
            return
        loop = checkpoint.read("run")
        now = setting_of(run)
        moved = changes_of_setting(saved_setting(checkpoint, now), now, run.step)
        self._changes += map(_as_sentence, moved)
        if (length := loop["progress"]["max_steps"]) not in (None, run.max_steps) and run.max_steps:
            self._changes.append(f"The run's length was {length} steps and is now {run.max_steps}.")
        if self._same_next_batch and "next_data" in checkpoint.sections():
            fingerprint = checkpoint.read("next_data", rank=saved_rank(checkpoint, self._world))
            next_data.check(
                fingerprint, self._world, exactly=not moved, on_change=self._note_other_data
            )

    def _note_other_data(self) -> None:
        change = "The data has other examples, and goes on from the place that the parent reached."
        if self._plan.data.is_stream:
            change += f" To begin a new stream, pass Data(stream, first_step={self._step})."
        known = len(self._changes)
        self._changes.append(change)
        assert self.checkpoint is not None
        self._note_best_so_far(self.checkpoint.read("run")["log"])
        if self._say is not None:  # Where a callback may set the data, only the first step tells.
            self._say("\n".join(self._changes[known:]))
            self._world.on_first(self._write_lineage)

    def inherit(self, folder: RunFolder, lines: int, begin_attempt: Callable[[], None]) -> None:
        """On rank 0, fill the new run's folder. The parent's log had that many `lines`."""
        parent, step = self._parent, self._step
        if (log := None if parent is None else parent.log_file) is not None:
            bring(log.path)
        if lines > (0 if log is None else log.count_before(log.find_cut(step))):
            self._leave_behind("lines of the log that are no longer beside the checkpoint")
        best = self._earlier_best()
        self._write_lineage()
        copy_history(parent, folder, step)
        begin_attempt()
        if best is not None:  # Only now, or the attempt would take it for the one to go on from.
            folder.store.copy_in(best)

    def _earlier_best(self) -> Path | None:
        best = None if self.checkpoint is None else self.checkpoint.manifest.best
        if best is None or best["step"] == self._step:
            return None
        path = None if self._parent is None else self._parent.store.checkpoints().get(best["step"])
        if path is None:
            self._leave_behind(f"the best checkpoint so far, of step {best['step']}, which is gone")
        return path

    def _write_lineage(self) -> None:
        if self._plan.run_dir is not None:
            own = Branching(self._parent_name, self._step, self._changes)
            write_lineage(self._plan.run_dir, [*self._ancestors, own])

    def announce(self, say: Callable[[str], None]) -> None:
        self._say, ending = say, ":" if self._changes else ", unchanged."
        say(f"It is a fork of {self._source}, at step {self._step}{ending}")
        for change in self._changes:
            say(f"  {change}")


def _without_origin(identity: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if key != "origin"}


def _as_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}." if clause.startswith("the ") else f"{clause}."
