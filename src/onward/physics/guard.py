"""Refusing what would give wrong derivatives or wrong means without a word."""

from typing import NoReturn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.conf import TrainingConf
from onward.distributed import is_sharded
from onward.errors import InputError
from onward.physics.derivatives import NO_HALF_PRECISION
from onward.torchutil.private import is_compiled_in_place


class Guard(Callback):
    """Checks at the start of a fit that the config and the model suit a Problem."""

    def __init__(self, conf: TrainingConf) -> None:
        self._shape = conf.batch_size, conf.grad_agg_freq

    def on_fit_start(self, run: Run) -> None:
        model = run.state.model
        if (run.conf.batch_size, run.conf.grad_agg_freq) != self._shape:
            raise InputError("Build the Problem with the Trainer's batch_size and grad_agg_freq.")
        if run.conf.grad_agg_schedule:
            raise InputError("A Problem's steps have one size. Leave out grad_agg_schedule.")
        if run.conf.amp or any(p.element_size() < 4 for p in model.parameters()):
            raise InputError(f"Constraints can't train in 16 bits: {NO_HALF_PRECISION}")
        if any(map(is_sharded, model.parameters())):
            raise InputError(
                "A sharded model lets go of its weights after the first derivative, and "
                "constraints need them again. Leave sharding out: ranks then share the points."
            )
        if any(map(is_compiled_in_place, model.modules())):
            refuse_compiling("model")


def refuse_compiling(part: str) -> NoReturn:
    raise InputError(
        "torch.compile can't differentiate a derivative, as training on constraints does. "
        f"Leave the {part} uncompiled."
    )
