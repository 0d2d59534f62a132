"""One step: each objective takes its turn. This knows nothing of the log or the clock."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from onward.conf import TrainingConf
from onward.data.batching import Microbatches
from onward.distributed import World
from onward.errors import NonFiniteError, some
from onward.metrics.scalars import Scalar
from onward.state.progress import StepResult
from onward.state.schedule import Schedule, load_states, states_of
from onward.state.train_state import TrainState
from onward.step.backlog import Backlog, StepFigures
from onward.step.objective import Objective, may_skip
from onward.step.review import Review
from onward.step.tally import Tally, Verdict
from onward.torchutil.modules import Buffers


class Stepper:
    def __init__(
        self,
        state: TrainState,
        objectives: list[Objective],
        conf: TrainingConf,
        world: World,
        buffers: Buffers,
        indices_of: Callable[[int], Any],
    ) -> None:
        """`indices_of(step)` gives a step's examples for an error message, or None."""
        self._state, self._objectives, self._conf = state, objectives, conf
        self._world, self._buffers, self._indices_of = world, buffers, indices_of
        self._skipped_steps = 0
        self._rates: list[list[Any]] = [[] for _ in objectives]
        self._on_device = [item.loss.scalars for item in objectives if item.loss.defers]
        self.backlog = Backlog()

    def step(self, microbatches: Microbatches, examples: int, review: Review | None) -> StepResult:
        state, result, left_out = self._state, StepResult(), False
        figures = StepFigures(state.step)
        if state.average is not None:
            state.average.include_unfrozen()
        for turn, objective in enumerate(self._objectives):
            self._rates[turn] = objective.update.rates()
            if len(self._objectives) > 1 and _is_frozen(objective):
                continue
            buffers = self._buffers.copies() if review or may_skip(self._conf) else []
            tally = objective.optimize(state.step, microbatches, examples, review)
            if tally.verdict is Verdict.APPLY:
                result.updated = True
                if tally.step_length is not None:
                    self._rates[turn] = [tally.step_length] * len(self._rates[turn])
                # The turns see the same batches, so these count once.
                result.images = max(result.images, tally.images)
                result.videos = max(result.videos, tally.videos)
            elif tally.verdict is not Verdict.EMPTY:
                self._leave_out(tally, buffers)
                left_out = True
                result.skipped |= tally.verdict is Verdict.SKIPPED
            figures.turns.append((turn, tally, self._norm_key(objective)))
            if turn == 0:
                result.weight, figures.rate = tally.weight, self._first_rate()

        self._objectives[-1].reduction.end_step(self._buffers)
        if result.updated and state.average is not None:
            state.average.update()
        self._skipped_steps += left_out
        if self._on_device:
            figures.awaited = [item.newest for item in self._on_device if item.newest]
        self.backlog.add(figures)
        return result

    def skip_step(self) -> StepResult:
        """A step that runs no pass, and so leaves the model as it is."""
        for turn, objective in enumerate(self._objectives):
            self._rates[turn] = objective.update.rates()
            objective.reduction.begin(objective.update.parameters())  # which drops the gradients
        self._skipped_steps += 1
        self.backlog.add(StepFigures(self._state.step))
        result = StepResult()
        result.skipped = True
        return result

    def _leave_out(self, tally: Tally, buffers: list[Any]) -> None:
        if tally.verdict is Verdict.NONFINITE and self._conf.on_nonfinite != "skip":
            raise self._nonfinite(self._state.step, tally)
        # The forward pass may have put NaN into running statistics.
        self._buffers.put_back(buffers)

    def _norm_key(self, objective: Objective) -> str | None:
        shown = self._conf.grad_clip_max_norm is not None and self._conf.monitor_grad_clip
        once = self._world.rank == 0  # and not once a rank
        return f"{objective.loss.prefix}grad_norm" if shown and once else None

    def _first_rate(self) -> Scalar:
        loss, rate = self._objectives[0].loss, self._rates[0][0] if self._rates[0] else 0.0
        on_device = loss.defers and isinstance(rate, Tensor) and rate.device == loss.device
        return loss.scalars.collect([rate])[0] if on_device else rate

    def raise_if_nonfinite(self) -> None:
        """For the verdicts that a GPU deferred, as far as the backlog has handed them on."""
        if (step := self.backlog.first_nonfinite) is not None:
            raise self._nonfinite(step, None)

    def _nonfinite(self, step: int, tally: Tally | None) -> NonFiniteError:
        what, where, indices = "loss or its gradient", "", self._indices_of(step)
        if tally is not None:
            what = "gradient" if math.isfinite(tally.total) else "loss"
            mine = [
                (offset, size)
                for offset, size, measured in tally.batches
                if measured.weight and not math.isfinite(measured.loss)
            ]
            spans = sorted(span for spans in self._world.gather(mine) for span in spans)
            if spans and indices is not None:
                indices = [i for offset, size in spans for i in indices[offset : offset + size]]
        if indices is not None:
            where = f", on the examples with indices {some(indices, 256)}"
        return NonFiniteError(
            f"The {what} is not finite in step {step + 1}{where}. Check the data and the learning "
            'rate, or set on_nonfinite to "skip" to leave such steps out.'
        )

    def schedules(self) -> list[Schedule]:
        return [item for objective in self._objectives for item in objective.update.schedules]

    def gauges(self) -> dict[str, float]:
        """The figures that are logged as they stand, not as means."""
        gauges: dict[str, float] = {}
        for objective, rates in zip(self._objectives, self._rates, strict=True):
            own = {f"lr_{group}" if group else "lr": float(r) for group, r in enumerate(rates)}
            own |= objective.scale.gauges()
            gauges |= {objective.loss.prefix + key: value for key, value in own.items()}
            if may_skip(self._conf) or self._skipped_steps:
                gauges["skipped_steps"] = self._skipped_steps
        return gauges

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self._skipped_steps,
            "rates": self._rates,
            "objectives": {
                objective.loss.name: {
                    **states_of(objective.update.schedules),
                    "scale": objective.scale.state_dict(),
                }
                for objective in self._objectives
            },
        }

    def load_state_dict(self, state: Mapping[str, Any], *, in_place: bool) -> None:
        self._skipped_steps, self._rates = state["skipped"], state["rates"]
        for objective in self._objectives:
            saved = state["objectives"][objective.loss.name]
            load_states(objective.update.schedules, saved, in_place=in_place)
            if saved["scale"] is not None:
                objective.scale.load_state_dict(saved["scale"])


def _is_frozen(objective: Objective) -> bool:
    return not any(parameter.requires_grad for parameter in objective.update.parameters())
