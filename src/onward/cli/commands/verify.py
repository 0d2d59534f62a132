from pathlib import Path
from typing import Annotated

import typer

from onward.errors import CheckpointError, DamagedCheckpointError, shown
from onward.files import remove
from onward.location import Url, as_location


def verify(
    run: Annotated[str, typer.Argument(help="A run folder or one checkpoint, as a path or a URL.")],
) -> None:
    """Check a run's checkpoints and frozen files against their checksums. Nothing is changed."""
    from onward.storage.copies import local_copy

    with local_copy(run) as path:
        _verify(path, is_copy=isinstance(as_location(run), Url))


def _verify(run: Path, *, is_copy: bool) -> None:
    from onward.checkpoint import manifest
    from onward.checkpoint.store import Store
    from onward.storage.downloads import Outdated

    single = (run / manifest.MANIFEST).exists()
    paths = [run] if single else [*Store(run).checkpoints().values()]
    if not paths:
        raise CheckpointError(f"There is no checkpoint in {run}.")
    damaged, sound_frozen_files = 0, set[Path]()
    for path in paths:
        try:
            manifest.verify(path, sound=sound_frozen_files)
        except Outdated:
            pass
        except DamagedCheckpointError as error:
            if path.exists():  # Otherwise a live run has just pruned it.
                damaged += 1
                print(f"{path.name}  DAMAGED  {shown(error)}")
        else:
            print(f"{path.name}  ok")
        if is_copy:  # The disk needn't hold them all.
            remove(path)
    for file in sorted(sound_frozen_files):
        print(f"{file.parent.name}/{file.name}  ok")
    if damaged:
        raise DamagedCheckpointError(
            f"{damaged} of {len(paths)} checkpoints are damaged. A resume passes over them."
        )
