"""Whether workers are forked or spawned, and whether the user's script allows for spawning."""

import dis
import multiprocessing
import sys
import threading
from types import FrameType
from typing import Literal

from onward.errors import InputError

Method = Literal["fork", "spawn"]


def start_method(chosen: str | None = None) -> Method:
    """The method for workers that are about to start, given a loader's own choice, if it has one.

    A fork server is never used. It would be the workers' parent, so they would outlive a killed
    job, and end early when a scheduler signals the server. Spawning starts them just as fresh.
    """
    if (chosen or _users_choice()) == "fork":
        return "fork"
    if (script := _unguarded_script()) is not None:
        raise InputError(
            f"With the start method 'spawn' or 'forkserver', each data worker would run {script} "
            'again, and train. Put the training under `if __name__ == "__main__":`, or set '
            "num_workers to 0."
        )
    return "spawn"


def _users_choice() -> str:
    method = multiprocessing.get_start_method(allow_none=True)  # Without that, asking sets it.
    default = multiprocessing.get_all_start_methods()[0]
    # Python 3.14's default is no sign of a choice: any progress bar of tqdm sets it.
    if sys.platform == "linux" and method in (None, default):
        return "fork"
    return method or default


def _unguarded_script() -> str | None:
    """The main script's path, if running it again is sure to lead to this very call.

    This is settled before any worker starts, because a second run of the script would join the
    process group and open the run folder before it came to anything that could stop it.
    """
    main = sys.modules["__main__"]
    name = getattr(main.__spec__, "name", "")
    if name.rpartition(".")[2] == "__main__":  # Python doesn't run a package's main again.
        return None
    frames: list[FrameType] = []
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals is vars(main):
            frames.append(frame)
        frame = frame.f_back
    from_the_top = frames and frames[-1].f_code.co_name == "<module>"
    if not from_the_top or any(map(_has_a_way_around, frames)):
        return None
    return getattr(main, "__file__", None)  # A notebook has none, and isn't run again.


def _has_a_way_around(frame: FrameType) -> bool:
    """Whether the code before the frame's call could return, or jump past that call.

    Any condition may be a guard. The bytecode is read since the file may have been edited.
    """
    return any(
        earlier.opname.startswith("RETURN_")
        or (earlier.opcode in dis.hasjrel and earlier.argval > frame.f_lasti)
        for earlier in dis.get_instructions(frame.f_code)
        if earlier.offset < frame.f_lasti
    )
