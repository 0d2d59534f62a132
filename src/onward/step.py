"""One step: each objective takes its turn, and the books are kept."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from onward.conf import TrainingConf
from onward.data.work import Piece
from onward.distributed import World, broadcast_from_first, is_sharded
from onward.errors import InputError, NonFiniteError, some
from onward.hooks import Run
from onward.loss import Loss
from onward.modules import Buffers
from onward.objective import Objective, Outcome, Verdict
from onward.optimizers import needs_closure, weights_of
from onward.record import RECORD_KEYS
from onward.scalars import Means
from onward.schedule import Schedule, needs_metric
from onward.state import TrainState
from onward.state_io import by_name, replicated_modules


def refuse_what_cannot_work(state: TrainState, conf: TrainingConf, world: World) -> None:
    optimizers = by_name(state.optimizer).values()
    if any(map(nn.parameter.is_lazy, state.model.parameters())):
        raise InputError(
            "The model has lazy modules, whose parameters have no shape yet. Call it on one batch "
            "after setup(conf), before making the optimizer."
        )
    closures = any(map(needs_closure, optimizers))
    if any(map(needs_metric, by_name(state.scheduler).values())):
        raise InputError(
            "A TrainState's scheduler is stepped after each update, with no metric. For a plateau "
            'scheduler use onward.callbacks.LRSchedulerCallback(make, metric="validation/loss").'
        )
    if closures and conf.amp and conf.amp_dtype == "float16":
        raise InputError(
            "An optimizer with a closure, such as L-BFGS, can't skip an evaluation that overflows, "
            'so it can\'t work with float16. Turn amp off, or set amp_dtype to "bfloat16".'
        )
    if any(map(is_sharded, state.model.parameters())):
        if closures or len(optimizers) > 1:
            raise InputError(
                "A model that is sharded with fully_shard trains with one ordinary optimizer. For "
                "several optimizers or L-BFGS, leave fully_shard out: they work with replicas."
            )
        if not any(is_sharded(weight) for item in optimizers for weight in weights_of(item)):
            raise InputError(
                "Build the optimizer after fully_shard, which replaces the parameters."
            )
    embeddings = (m for m in state.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if world.size > 1 and any(module.sparse for module in embeddings):
        raise InputError("Sparse gradients don't work on several ranks. Set sparse=False.")


class Stepper:
    def __init__(
        self,
        run: Run,
        losses: list[Loss],
        world: World,
        indices_of: Callable[[int], Any],
        hyperparameters: Mapping[str, Any],
        *,
        fresh: bool,
    ) -> None:
        """`hyperparameters` are each optimizer's from before the callbacks could change them."""
        state, conf, device, length = run.state, run.conf, run.device, run.max_steps
        self._run, self._state, self._world, self._indices_of = run, state, world, indices_of
        optimizers, schedulers = by_name(state.optimizer), by_name(state.scheduler)
        self._objectives = [
            Objective(
                loss,
                Schedule(
                    optimizers[loss.name],
                    schedulers.get(loss.name),
                    length,
                    fresh=fresh,
                    built=None if loss.name in schedulers else hyperparameters[loss.name],
                ),
                conf,
                world,
                device,
                turn if len(losses) > 1 else None,
            )
            for turn, loss in enumerate(losses)
        ]
        self._buffers = Buffers(replicated_modules(state), ignore=RECORD_KEYS)
        self._rates: list[list[Any]] = [[] for _ in losses]
        self._skipped = 0
        self._first_nonfinite: Any = -1
        self._clock = time.perf_counter()
        self.window, self.console_window = Means(), Means()

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def take_step(self, pieces: list[Piece], examples: int) -> None:
        state = self._state
        updated = skipped = False
        images = videos = 0
        for turn, objective in enumerate(self._objectives):
            # A scheduler changes a rate that is a tensor in place; adding 0 copies it.
            self._rates[turn] = [
                g["lr"] + 0 for g in objective.optimizer.param_groups if g.get("lr") is not None
            ]
            buffers = [buffer.clone() for buffer in self._buffers] if objective.may_skip else ()
            outcome = objective.optimize(state.step, pieces, examples)
            if outcome.verdict is Verdict.APPLY:
                updated = True
                # The turns see the same batches, so these count once.
                images, videos = max(images, outcome.images), max(videos, outcome.videos)
                if outcome.unread_finite is not None:
                    self._note_unread(outcome.unread_finite)
            elif outcome.verdict is not Verdict.EMPTY:
                if outcome.verdict is Verdict.NONFINITE and self._run.conf.on_nonfinite == "stop":
                    raise self._nonfinite(state.step, outcome)
                skipped = True
                # The forward pass may have put NaN into running statistics.
                for buffer, before in zip(self._buffers, buffers, strict=True):
                    buffer.copy_(before)
            if outcome.verdict is Verdict.APPLY or math.isfinite(outcome.total):
                self.window.merge(outcome.means)
                self.console_window.merge(outcome.means)
            if turn == 0:
                self._run.weight = outcome.weight

        if self._world.size > 1:
            # Rank 0's buffers are the ones that are saved, so all go on from those, as in DDP.
            broadcast_from_first(self._buffers)
        if updated and state.average is not None:
            state.average.update()
        started, self._clock = self._clock, time.perf_counter()
        state.record.add(
            iterations=updated, images=images, videos=videos, seconds=self._clock - started
        )
        state.step += 1
        self._run.updated = updated
        self._skipped += skipped

    def _note_unread(self, finite: torch.Tensor) -> None:
        first = self._first_nonfinite
        self._first_nonfinite = torch.where(finite | (first >= 0), first, self._state.step)

    def check_unread(self) -> None:
        """Wait for the GPU's verdicts. Call this before anything is logged or saved."""
        if (step := int(self._first_nonfinite)) >= 0:
            raise self._nonfinite(step, None)

    def _nonfinite(self, step: int, outcome: Outcome | None) -> NonFiniteError:
        what, where, indices = "loss or its gradient", "", self._indices_of(step)
        if outcome is not None:
            what = "gradient" if math.isfinite(outcome.total) else "loss"
            mine = [(p.offset, p.size) for p, loss in outcome.losses if not math.isfinite(loss)]
            spans = sorted(span for spans in self._world.gather(mine) for span in spans)
            if spans and indices is not None:
                indices = [i for offset, size in spans for i in indices[offset : offset + size]]
        if indices is not None:
            where = f", on the examples with indices {some(indices, 256)}"
        return NonFiniteError(
            f"The {what} is not finite in step {step + 1}{where}. Check the data and the learning "
            'rate, or set on_nonfinite to "skip" to leave such steps out.'
        )

    def figures(self, window: Means) -> dict[str, float]:
        """The training figures since `window` was last read."""
        self.check_unread()
        figures = window.take(self._world)
        for objective, rates in zip(self._objectives, self._rates, strict=True):
            prefix = objective.loss.prefix
            for group, rate in enumerate(rates):
                figures.setdefault(f"{prefix}lr{f'_{group}' if group else ''}", float(rate))
            if objective.scale is not None:
                figures[f"{prefix}loss_scale"] = objective.scale.value
            if objective.may_skip:
                figures["skipped_steps"] = self._skipped
        return {f"train/{key}": value for key, value in figures.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self._skipped,
            "rates": self._rates,
            "windows": self._world.gather(self.window.on_host()),
            "objectives": {
                objective.loss.name: {
                    "schedule": objective.schedule.state_dict(),
                    "scale": objective.scale and objective.scale.state_dict(),
                }
                for objective in self._objectives
            },
        }

    def load_state_dict(self, state: Mapping[str, Any], *, in_place: bool) -> None:
        self._skipped, self._rates = state["skipped"], state["rates"]
        windows, world = state["windows"], self._world
        if len(windows) == world.size:
            self.window = Means(windows[world.rank])
        elif world.rank == 0:
            self.window = Means.of(windows)
        for objective in self._objectives:
            saved = state["objectives"][objective.loss.name]
            objective.schedule.load_state_dict(saved["schedule"], in_place=in_place)
            if objective.scale is not None and saved["scale"] is not None:
                objective.scale.load_state_dict(saved["scale"])
