"""Noticing a loss that talks to the other ranks, and whose result so depends on their number."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from onward.distributed.world import background_groups
from onward.errors import InputError
from onward.torchutil.private import watching_collectives


class CommunicationGuard:
    def __init__(self) -> None:
        self._watch = ExitStack()
        self._any_began: Callable[[], bool] | None = None

    @contextmanager
    def forbidding(self) -> Iterator[None]:
        self._start()
        try:
            yield
        finally:
            began = self._stop()
        _refuse_if(began)

    @contextmanager
    def allowing(self) -> Iterator[None]:
        """For FSDP2's own collectives, which come in the middle of the loss."""
        is_on = self._any_began is not None
        _refuse_if(self._stop())
        yield
        if is_on:
            self._start()

    def _start(self) -> None:
        self._any_began = self._watch.enter_context(watching_collectives(background_groups()))

    def _stop(self) -> bool:
        began, self._any_began = self._any_began is not None and self._any_began(), None
        self._watch.close()
        return began


def _refuse_if(began: bool) -> None:
    if began:
        raise InputError(
            "loss_fn communicates with the other ranks, so its result depends on their number. "
            "rank_invariant needs a loss that each batch has by itself."
        )
