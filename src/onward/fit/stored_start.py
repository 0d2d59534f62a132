"""Opening and closing a run that lives in object storage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onward.distributed import World
from onward.errors import warn
from onward.fit.mirror import Mirror, StoreMirror
from onward.location import Url
from onward.runfolder.folder import RunFolder
from onward.storage.working_folder import WorkingFolder


def open_stored_run(url: Url, world: World, stack: ExitStack) -> tuple[Mirror, Path]:
    """Take the run for this job, and give each rank its working folder."""
    working = WorkingFolder(url, world.rank, stack)
    mirror = stack.enter_context(closing_mirror(StoreMirror(working)))
    head = world.on_first(working.take_lease)
    world.on_all(lambda: working.fill(head))
    # Format 1 took a URL for a path.
    if world.rank == 0 and not working.folder.exists() and RunFolder(Path(str(url))).exists():
        warn(
            f"{url} holds no run, so a new one starts. An older Onward has written one to the "
            f"local folder ./{Path(str(url))}. To go on with that, pass that path as run_dir, or "
            "copy its files to an empty URL."
        )
    return mirror, working.folder.path


@contextmanager
def closing_mirror(mirror: Mirror) -> Iterator[Mirror]:
    try:
        yield mirror
    except KeyboardInterrupt:
        mirror.close(wait=False)
        raise
    finally:
        mirror.close()
