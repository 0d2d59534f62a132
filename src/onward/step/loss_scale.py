"""Loss scaling for float16."""

import math
from collections.abc import Mapping
from typing import Any

from onward.errors import warn
from onward.step.tally import Tally, Verdict

_GROWTH_INTERVAL = 2000
_SMALLEST = 2.0**-24


class Scale:
    """This one stays at 1, since any precision but float16 has the range to do without."""

    value = 1.0
    weight_per_example = 1.0

    def adjust(self, tally: Tally, examples: int) -> None:
        """Learn from a step's verdict."""

    def gauges(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run that had a scale may go on without one."""


class LossScale(Scale):
    """torch's GradScaler rule: halve on an overflow, double after 2,000 updates without one.

    The scale is a plain number here, because the step folds it into the weights of its batches
    and makes one finiteness check serve both this and `on_nonfinite`.
    """

    def __init__(self, value: float) -> None:
        self.value = value
        self.good_steps = 0
        # A step's total weight is known only after its backward passes. Guessing it keeps
        # thousands of tokens an example from using up float16's range.
        self.weight_per_example = 1.0

    def adjust(self, tally: Tally, examples: int) -> None:
        # A NaN loss isn't of the kind that a smaller scale could mend.
        overflow = tally.verdict is Verdict.NONFINITE and not math.isnan(tally.total)
        if overflow:
            tally.verdict = Verdict.OVERFLOW
        elif tally.verdict is not Verdict.APPLY:
            return
        if (weight_per_example := tally.weight / examples) > 0:
            self.weight_per_example = 2.0 ** round(math.log2(weight_per_example))
        self.good_steps = 0 if overflow else self.good_steps + 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0
        elif overflow and self.value > _SMALLEST:
            self.value /= 2
        elif overflow:
            warn(
                "Gradients overflow float16 even at the smallest loss scale, so updates are being "
                'skipped. Look for the cause with amp off, or use amp_dtype="bfloat16".'
            )

    def gauges(self) -> dict[str, float]:
        return {"loss_scale": self.value}

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self)})
