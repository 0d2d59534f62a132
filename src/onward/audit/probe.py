"""The callback that watches a run for a check, and ends it after a few steps."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from onward.audit.fingerprints import of_object, of_values
from onward.audit.schedulers import Schedulers
from onward.audit.trace import Fingerprints, Plan, Trace
from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.conf import TrainingConf
from onward.data.spec import Data
from onward.state.inventory import Inventory, section
from onward.state.train_state import TrainState
from onward.step.loss import LossFn
from onward.torchutil.modules import bare_state
from onward.torchutil.optimizers import by_name
from onward.trainer import Trainer

_NEVER = 2**62
_MAX_CALLS = 256  # of a step, and of a validation; later ones still show in what they lead to
_OPAQUE = (Run, Trainer, TrainState, TrainingConf, torch.optim.Optimizer, LRScheduler)


class EndOfCheck(BaseException):
    """Leaves `fit()` as a kill would, past any `except Exception`, and before `on_fit_end`."""


class Probe(Callback):
    """It comes first among the callbacks, so at the start of a step it sees what the last left."""

    def __init__(self, plan: Plan, trace: Trace, given: Mapping[str, Any]) -> None:
        """`given` holds the Trainer's arguments, as the user gave them."""
        self._plan, self._trace, self._given = plan, trace, dict(given)
        self._run: Run | None = None
        self._validating = False
        self._calls = 0

    def watch(self, loss_fn: LossFn) -> LossFn:
        def watched(model: Any, batch: Any) -> Any:
            self._calls += 1
            if self._run is None or self._calls > _MAX_CALLS:
                return loss_fn(model, batch)
            step, add = self._run.step, self._trace.add
            call = f"in call {self._calls} of loss_fn"
            parts = of_values("batch", batch)  # Before loss_fn can change it.
            parts = {f"{name} {call}": text for name, text in parts.items()}
            result = loss_fn(model, batch)
            if self._validating:
                add(step, "validation batch", parts)
            else:
                add(step + 1, "batch", parts)
                loss = result.get("loss") if isinstance(result, Mapping) else result
                add(step + 1, "loss", of_values(call, loss))
            return result

        watched.__wrapped__ = loss_fn  # type: ignore[attr-defined]  # so its state is found
        return watched if callable(loss_fn) else loss_fn

    def on_fit_start(self, run: Run) -> None:
        plan, trace, conf = self._plan, self._trace, run.conf
        self._run = run
        self._schedulers = Schedulers(by_name(run.state.optimizer).values())
        trace.first = run.step if plan.first is None else plan.first
        trace.last = min(trace.first + plan.steps, run.max_steps or _NEVER)
        # Odd, so that a counter which starts again from 0 falls out of step with most periods.
        trace.restart = trace.first + ((trace.last - trace.first) // 2 | 1)
        # Everything is due once on each side of the restart, which comes inside a window.
        conf.summary_freq = conf.rec_validation_freq = max(trace.restart - 1, 1)
        conf.rec_results_freq = conf.rec_inference_freq = conf.summary_freq
        conf.rec_monitor_freq = conf.rec_constraint_freq = conf.summary_freq
        conf.save_network_freq = _NEVER if plan.copy_to is None else trace.restart
        conf.save_in_background, conf.keep_checkpoints, conf.keep_every = False, 1, None
        self._note_late_epoch(run)

    def _note_late_epoch(self, run: Run) -> None:
        epoch = run.steps_per_epoch
        waiting = [
            type(callback).__name__
            for callback in self._users_callbacks()
            if getattr(type(callback), "on_epoch_end", None) not in (None, Callback.on_epoch_end)
        ]
        if waiting and epoch is not None and epoch > self._trace.restart:
            self._trace.notes.append(
                f"No epoch ended before the restart, so what {', '.join(waiting)} keeps from "
                f"on_epoch_end wasn't checked. That takes --steps {2 * epoch}."
            )

    def on_batch_start(self, run: Run) -> None:
        self._calls = 0
        self._record_state(run)
        if run.step >= self._trace.last:
            self._finish(run)
        if run.step == self._trace.restart:
            self._trace.held_at_restart = self._held(run) | self._schedulers.look()[0]
            if self._plan.copy_to is not None:
                shutil.copytree(self._plan.run_dir, Path(self._plan.copy_to))
                run.conf.save_network_freq = _NEVER

    def on_step_end(self, run: Run) -> None:
        for name, parameter in self._trained(run).values():
            self._trace.add(run.step, "gradient", of_values(f"of {name}", parameter.grad))

    def on_validation_start(self, run: Run) -> None:
        self._validating, self._calls = True, 0

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        self._validating = False

    def on_fit_end(self, run: Run) -> None:
        self._record_state(run)
        self._finish(run)

    def _finish(self, run: Run) -> None:
        positions, self._trace.idle_schedulers = self._schedulers.look()
        self._trace.last, self._trace.held_at_end = run.step, self._held(run) | positions
        raise EndOfCheck

    def _trained(self, run: Run) -> dict[int, tuple[str, torch.Tensor]]:
        """The optimizers' tensors and their names, by id."""
        inventory = Inventory(run.state, by_name(self._given["loss_fn"]))
        parameters = inventory.parameters.items()
        return {id(p): (name, p) for name, p in parameters if inventory.is_trained(p)}

    def _record_state(self, run: Run) -> None:
        state, trained = run.state, self._trained(run)

        def add(kind: str, name: str, tree: Any) -> None:
            self._trace.add(run.step, kind, of_values(name, tree))

        # With the optimizers' tensors, of which some may lie outside the model.
        for name, tensor in (dict(trained.values()) | bare_state(state.model)).items():
            if not name.endswith("accum_train_in_hours"):
                add("model tensor", name, tensor)
        for key, optimizer in by_name(state.optimizer).items():
            prefix = f"{key}/" if key else ""
            for index, group in enumerate(optimizer.param_groups):
                # Groups that are built from a set have another order at each start.
                members = [trained[id(p)][0] for p in group["params"]]
                several = members and len(optimizer.param_groups) > 1
                which = f"the group of {min(members)}" if several else f"group {index}"
                for name in sorted(group.keys() - {"params", "param_names"}):
                    add("optimizer setting", f"{prefix}{name} of {which}", group[name])
            for parameter, entries in getattr(optimizer, "state", {}).items():
                if id(parameter) in trained:
                    add("optimizer state", f"of {prefix}{trained[id(parameter)][0]}", entries)
        for name, extra in state.extras.items():
            add("saved state", f"extras[{name!r}]", extra.state_dict())
        if state.average is not None:
            add("saved state", "average", state.average.thin_state_dict())

    def _users_callbacks(self) -> list[Any]:
        """The user's and the recipes'. The library's callbacks save all that matters, and what else
        they hold, such as timings, would be taken for lost state."""
        return [
            callback
            for callback in self._given["callbacks"]
            if not type(callback).__module__.startswith("onward.")
            or type(callback).__module__.startswith("onward.recipes.")
        ]

    def _held(self, run: Run) -> Fingerprints:
        own = [*map(id, self._users_callbacks())]
        seen = {id(item): item for item in (self, *self._given["callbacks"]) if id(item) not in own}
        found = of_object("the model", run.state.model, _OPAQUE, seen)
        for name, root in self._roots():
            found |= of_object(name, root, _OPAQUE, seen)
        return found

    def _roots(self) -> Iterator[tuple[str, Any]]:
        validation = self._given.get("validation")
        sets = validation if isinstance(validation, dict) else {"": validation}
        every = [("the data's", "", self._given["data"])]
        every += [("the validation data's", name, data) for name, data in sets.items()]
        for prefix, name, data in every:
            parts = vars(data) if isinstance(data, Data) else {"dataset": data}
            for part in ("dataset", "collate_fn", "order"):
                yield f"{prefix} {part}" + (f" {name!r}" if name else ""), parts.get(part)
        names = [type(callback).__name__ for callback in self._users_callbacks()]
        for index, (name, callback) in enumerate(zip(names, self._users_callbacks(), strict=True)):
            twins = names[:index].count(name)
            yield f"the callback {name}" + (f"#{twins + 1}" if twins else ""), callback
        for name, loss_fn in by_name(self._given["loss_fn"]).items():
            yield section("loss_fn", name), loss_fn
