"""The further hooks of Onward's own callbacks that measure a run."""

from contextlib import AbstractContextManager

from onward.callbacks.base import Callback
from onward.callbacks.run import Run


class Scorer(Callback):
    """A callback that can serve `Trainer.validate()` and keep the run's own figures apart."""

    def set_aside(self, run: Run, *, in_hook: bool) -> AbstractContextManager[None]:
        """Surrounds that validation, which is called from a hook, or else outside any fit."""
        raise NotImplementedError

    def note_loading(self, run: Run) -> None:
        """The next step's data is about to be loaded, ahead of `on_batch_start`."""
