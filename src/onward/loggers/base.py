"""The interface of a logger, and the guard that keeps a failing one from ending the training."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, warn
from onward.runfolder.media import Media

if TYPE_CHECKING:
    from onward.callbacks.run import Run


class Logger:
    """The base class of a copy of the log. Pass instances as `Trainer(loggers=[...])`.

    A logger receives each line of `metrics.jsonl`, and the logged media, on rank 0. Override the
    methods that you need. An error in one gives a warning, and training goes on.
    """

    def start(self, run: "Run") -> None:
        """Called first, as the run starts or resumes from `run.step`.

        By now `metrics.jsonl` holds the earlier steps only. Whatever was logged for `run.step` or
        later comes again.
        """

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Called with all the values of one step, by key."""

    def log_media(self, step: int, media: Sequence[Media]) -> None:
        """Called with all the images, texts and histograms of one step, before `log`."""

    def close(self) -> None:
        """Called when the fit ends in any way but a kill, and after a `start` that failed."""


def check_loggers(loggers: Iterable[Any]) -> list[Any]:
    if not isinstance(loggers, Iterable) or isinstance(loggers, str | Mapping):
        raise InputError("loggers must be a list of loggers.")
    loggers = list(loggers)
    for logger in loggers:
        if not isinstance(logger, Logger):
            raise InputError(f"{logger!r} is no logger: pass an instance of onward.loggers.Logger.")
    return loggers


class Loggers:
    """Calls each logger, and warns once of one that fails. One that can't start is dropped."""

    def __init__(self, loggers: Iterable[Logger]) -> None:
        self._loggers = list(loggers)
        self._failed: set[int] = set()

    @property
    def want_media(self) -> bool:
        """Whether any of them has a use for media."""
        return any(type(logger).log_media is not Logger.log_media for logger in self._loggers)

    def call(self, method: str, *args: Any) -> None:
        for logger in list(self._loggers):
            try:
                getattr(logger, method)(*args)
            except Exception as error:
                if method == "start":
                    self._loggers.remove(logger)
                    with suppress(Exception):
                        logger.close()
                if id(logger) not in self._failed:
                    self._failed.add(id(logger))
                    cause = f"{type(error).__name__}: {error}".rstrip(".")
                    warn(
                        f"{type(logger).__name__}.{method} failed ({cause}). Training goes on, "
                        "and this logger may lack steps."
                    )
