"""The keys of the config that are read once, when a fit starts."""

from onward.conf import TrainingConf
from onward.errors import InputError

_KEYS = (
    "max_steps",
    "max_epochs",
    "batch_size",
    "grad_agg_freq",
    "seed",
    "num_workers",
    "device",
    "deterministic",
    "amp",
    "amp_dtype",
    "on_nonfinite",
    "best_metric",
    "best_mode",
    "save_every_minutes",
    "time_limit_minutes",
)


class FixedKeys:
    def __init__(self, conf: TrainingConf) -> None:
        self._conf = conf
        self._values = {key: getattr(conf, key) for key in _KEYS}

    def check(self) -> None:
        """Refuse a change that would be ignored. Call this before anything is logged or saved."""
        for key, value in self._values.items():
            if (now := getattr(self._conf, key)) != value:
                stop = " To end a run early, call run.stop()." if key.startswith("max_") else ""
                raise InputError(
                    f"{key} was changed from {value!r} to {now!r} during the fit, where it can't "
                    f"take effect. Set it before fit().{stop}"
                )
