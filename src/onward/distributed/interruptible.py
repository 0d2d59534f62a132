"""An exchange between the ranks that a signal's handler can get the main thread out of."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from onward.distributed.world import World, forget_channel

_CHANNEL = "streams"


def abandon_gathers() -> None:
    """Call this on every rank if one may have given up a gather, which then blocks its channel."""
    forget_channel(_CHANNEL)


def interruptible_gather(world: World) -> Callable[[Any], list[Any]]:
    """Like `world.gather`, for all ranks or for one alone. It has a channel of its own, so one that
    was given up is in no other exchange's way."""
    if world.size == 1:
        return world.gather
    channel = World.on_host(_CHANNEL)

    def gather(value: Any) -> list[Any]:
        result: Future[list[Any]] = Future()

        def exchange() -> None:
            try:
                result.set_result(channel.gather(value))
            except Exception as error:
                result.set_exception(error)

        # Python runs no handler in a thread that waits inside torch.
        threading.Thread(target=exchange, name="onward-streams", daemon=True).start()
        return result.result()

    return gather
