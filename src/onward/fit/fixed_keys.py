"""The keys of the config that are read once, when a fit starts."""

from copy import copy

from onward.conf import TrainingConf
from onward.errors import InputError

_READ_BEFORE_THE_CALLBACKS = (
    "max_steps",
    "max_epochs",
    "batch_size",
    "grad_agg_freq",
    "grad_agg_schedule",
    "num_workers",
    "device",
    "deterministic",
    "rank_invariant",
    "best_metric",
    "best_mode",
    "save_every_minutes",
    "time_limit_minutes",
    "hang_timeout_minutes",
    "collective_timeout_minutes",
)
_READ_AFTER_ON_FIT_START = ("amp", "amp_dtype", "amp_init_scale")


class FixedKeys:
    def __init__(self, conf: TrainingConf, *, has_length: bool) -> None:
        self._conf = conf
        self._values = {key: copy(getattr(conf, key)) for key in _READ_BEFORE_THE_CALLBACKS}
        if not has_length:
            del self._values["max_epochs"]  # No number of steps has been worked out from it.

    def note_start(self) -> None:
        """Call this after `on_fit_start`."""
        self._values |= {key: getattr(self._conf, key) for key in _READ_AFTER_ON_FIT_START}
        self.check()

    def check(self) -> None:
        """Refuse a change that would be ignored. Call this before anything is logged or saved."""
        for key, value in self._values.items():
            if (now := getattr(self._conf, key)) != value:
                early = " or in on_fit_start" if key in _READ_AFTER_ON_FIT_START else ""
                stop = " To end a run early, call run.stop()." if key.startswith("max_") else ""
                raise InputError(
                    f"{key} was changed from {value!r} to {now!r} during the fit, where it can't "
                    f"take effect. Set it before fit(){early}.{stop}"
                )
