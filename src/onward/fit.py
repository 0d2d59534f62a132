"""The parts of one `Trainer.fit`, and how they start, resume, save and end together."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch

from onward import state_io
from onward.adjustments import Adjustments
from onward.checkpoint.contents import Contents
from onward.checkpoint.reader import Checkpoint
from onward.conf import StopCriterionConf
from onward.data.feed import open_feed
from onward.data.spec import Data
from onward.data.work import Batching
from onward.display import Display, format_figures
from onward.distributed import broadcast_from_first
from onward.errors import some, warn
from onward.hooks import Hooks, Run
from onward.journal import Journal
from onward.keeper import NEW_RUN, Keeper
from onward.loggers import Logger
from onward.loss import Loss
from onward.modules import trained_in_eval_mode
from onward.optimizers import weights_of
from onward.progress import Progress
from onward.schedule import hyperparameters_of
from onward.step import Stepper
from onward.weights import load_weights


class Fit:
    stepper: Stepper
    _adjustments: Adjustments

    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        data: Data,
        batching: Batching,
        stop: StopCriterionConf,
        loggers: list[Logger],
    ) -> None:
        self.run, self.hooks, self.world = run, hooks, batching.world
        self.feed = open_feed(data, batching)
        self.position: Any = None
        self.progress = Progress(asdict(stop))
        self.keeper = None if run.run_dir is None else Keeper(run.run_dir, run, self.world)
        speaks = run.rank == 0
        folder = self.keeper.folder if self.keeper is not None and speaks else None
        self.journal = Journal(run.conf, stop, folder, loggers if speaks else ())
        self.display = Display(run)
        self.seconds = dict.fromkeys(("steps", "data", "validation", "saving"), 0.0)
        self.resumed = False
        self._identity = {
            "the seed": run.conf.seed,
            "the step size (batch_size × grad_agg_freq)": batching.step_size,
            **self.feed.identity(),
        }
        run.steps_per_epoch = self.feed.steps_per_epoch
        if run.conf.max_epochs is not None:
            run.max_steps = run.steps_per_epoch and run.conf.max_epochs * run.steps_per_epoch

    @property
    def reason(self) -> str | None:
        return self.progress.reason(
            self.run.state.step, self.run.max_steps, self.run.conf.max_epochs
        )

    @contextmanager
    def running(
        self,
        losses: list[Loss],
        init_from: str | os.PathLike[str] | None,
        config: Mapping[str, Any],
    ) -> Iterator[None]:
        """Bring the run to where it should go on from. Afterwards, leave the folder in order."""
        with ExitStack() as stack:
            checkpoint = self.keeper.open(stack, self._identity) if self.keeper else None
            self._start(losses, checkpoint, init_from)
            if self.keeper is not None:
                idle = self.reason is not None and not self.progress.unfinished
                self.keeper.begin(config, self._capture(trial=True), self.resumed, idle=idle)
            self.journal.loggers.call("start", self.run)
            stack.callback(self.journal.loggers.call, "close")
            self._announce_start(checkpoint)
            stack.callback(self.display.close)
            self.display.start()
            self.stepper.start_clock()
            try:
                yield
            except BaseException as error:
                self._end_abruptly(error)
                raise
        self._announce_end()

    def _start(self, losses: list[Loss], checkpoint: Checkpoint | None, init_from: Any) -> None:
        run, state = self.run, self.run.state
        step_before, self.resumed = state.step, checkpoint is not None
        fresh, optimizers = step_before == 0, state_io.by_name(state.optimizer)
        if checkpoint is not None:
            state.step = checkpoint.manifest.step
            saved = checkpoint.read("run")
            self.progress = Progress.resumed(saved["progress"], self.journal.criterion.conf)
            run.epoch, run.ends_epoch = self.progress.epoch, self.progress.ends_epoch
        else:
            self.position = self.feed.first_position()
            if init_from is not None and fresh:
                state.record.set(load_weights(state.model, init_from))
            if self.world.size > 1:
                held = [w for item in optimizers.values() for w in weights_of(item)]
                modules = torch.nn.ModuleList(state_io.replicated_modules(state))
                weights = {id(w): w for w in (*modules.parameters(), *held)}
                broadcast_from_first([*weights.values(), *modules.buffers()])
            state.record.adopt_buffers()
        run.is_last_step = self.reason is not None
        if not state.model.training:  # Otherwise any module in eval mode is so on purpose.
            state.train()

        built = {name: hyperparameters_of(optimizer) for name, optimizer in optimizers.items()}
        # Before the restore, so that whatever a callback builds or sets is then restored over.
        self.hooks.call("on_fit_start")
        self.stepper = Stepper(run, losses, self.world, self.feed.indices, built, fresh=fresh)
        self._adjustments = Adjustments(state)
        if checkpoint is not None:
            state.step = step_before  # as it must stay if the checkpoint is refused
            self._restore(checkpoint, saved)
        elif state.average is not None:
            state.average.start(again=fresh)

    def _restore(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> None:
        state, rank = self.run.state, state_io.saved_rank(checkpoint, self.world)
        in_place = 0 < state.step == checkpoint.manifest.step  # a second fit() in this process
        self._adjustments.load_state_dict(saved["adjustments"], apply=not in_place)
        state_io.check_model(state, checkpoint, NEW_RUN)
        self.position = checkpoint.read("stream", rank=rank)
        self.feed.check_position(self.position)
        state_io.restore(state, checkpoint, self.world)
        self.stepper.load_state_dict(saved["stepper"], in_place=in_place)
        self.journal.load_state_dict(saved["journal"])
        self.hooks.load_states(checkpoint.read("callbacks", rank=rank))
        self.run._logged.clear()  # What the start logs is in the log from the first time.
        changes = [
            f"{name} was {saved['setting'][name]} and is now {now}"
            for name, now in self._setting().items()
            if saved["setting"].get(name, now) != now
        ]
        if changes and self.reason is None:
            self.display.say(f"From here on the bits may differ: {'; '.join(changes)}.")

    def _setting(self) -> dict[str, Any]:
        """What may change at a resume, but decides the last bits."""
        conf = self.run.conf
        return {
            "the number of ranks": self.world.size,
            "the number of threads": torch.get_num_threads(),
            "the device": self.run.device.type,
            "torch": str(torch.__version__),
            "batch_size": conf.batch_size,
            "autocast": conf.amp_dtype if conf.amp else "off",
            "grad_clip_max_norm": conf.grad_clip_max_norm,
        }

    def _capture(self, *, trial: bool = False) -> Contents:
        callbacks = self.hooks.collect_states(trial=trial)
        run = {
            "progress": asdict(self.progress),
            "stepper": self.stepper.state_dict(),
            "adjustments": self._adjustments.state_dict(),
            "journal": self.journal.state_dict(),
            "setting": self._setting(),
        }
        contents = state_io.capture(
            self.run.state,
            self.run.rank,
            shared={"run": run, "identity": self._identity},
            own={"callbacks": callbacks, "stream": self.position},
        )
        if (best := self.journal.best).step is not None:
            contents.best = {"metric": best.metric, "value": best.value, "step": best.step}
        return contents

    def save(self) -> None:
        if self.keeper is not None:
            with self.timing("saving"):
                self.stepper.check_unread()
                self.keeper.background.wait()
                self.keeper.save(self._capture())

    def wait_for_save(self) -> None:
        if self.keeper is not None:
            with self.timing("saving"):
                self.keeper.background.wait()

    @property
    def save_failed(self) -> bool:
        return self.keeper is not None and self.keeper.background.error is not None

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - started

    def _announce_start(self, checkpoint: Checkpoint | None) -> None:
        run, say = self.run, self.display.say
        if self.reason is not None and not self.progress.unfinished:
            more = {
                "stop_criterion": "change the stop criterion",
                "callback": "start a new run from it with init_from",
            }.get(self.reason, f"raise {self.reason}")
            say(f"This run ended at step {run.step}. To train on, {more}.")
            return
        model = run.state.model
        size = sum(weight.numel() for weight in model.parameters())
        where = f"{run.world_size} ranks ({run.device.type})" if run.world_size > 1 else run.device
        length = f"{run.max_steps} steps" if run.max_steps else f"{run.conf.max_epochs} epochs"
        examples = run.conf.batch_size * run.conf.grad_agg_freq
        say(
            f"Training {type(model).__name__} ({size:,} parameters) on {where}: "
            f"{length}, {examples} examples a step."
        )
        if run.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            say("Some GPU kernels vary from run to run. For equal bits, turn on `deterministic`.")
        if resting := trained_in_eval_mode(model):
            say(f"{some(resting, 1)} will train in eval mode. If that isn't meant, call .train().")
        if checkpoint is not None:
            say(f"Resuming at step {run.step} from {checkpoint.path}.")
        elif run.run_dir is not None:
            say(f"Starting a new run in {run.run_dir}.")

    def _announce_end(self) -> None:
        run, best, say = self.run, self.journal.best, self.display.say
        criterion = self.journal.criterion.conf
        why = {
            "stop_criterion": f"{criterion.metric} didn't improve for {criterion.patience} steps",
            "callback": "a callback asked to stop",
        }.get(self.reason or "", f"it reached {self.reason}")
        say(f"{self.outcome.capitalize()} at step {run.step}: {why}.")
        if best.metric is not None and best.value is not None:
            say(f"Best: {format_figures({best.metric: best.value})} at step {best.step}.")
        elif run.conf.best_metric is not None:
            warn(f"No best checkpoint was kept: no finite {run.conf.best_metric!r} was logged.")
        if run.run_dir is not None:
            say(f"The log, checkpoints and results are in {run.run_dir}.")

    @property
    def outcome(self) -> str:
        return "stopped early" if self.progress.stopped_by else "finished"

    def report(self, outcome: str, detail: str = "") -> None:
        if self.keeper is not None:
            self.keeper.report(outcome, detail, self.seconds)

    def _end_abruptly(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            # A save that is under way holds a state from before the error, and is worth having.
            try:
                self.wait_for_save()
            except Exception as second:
                error.add_note(f"The last save failed too: {second}")
            self.report("failed", f"{type(error).__name__}: {error}")
        else:
            self.report("interrupted", "; ".join(getattr(error, "__notes__", [repr(error)])))
