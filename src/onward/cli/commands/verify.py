from pathlib import Path
from typing import Annotated

import typer

from onward.errors import CheckpointError, DamagedCheckpointError


def verify(run: Annotated[Path, typer.Argument(help="A run folder, or one checkpoint.")]) -> None:
    """Check a run's checkpoints and frozen files against their checksums. Nothing is changed."""
    from onward.checkpoint import manifest
    from onward.checkpoint.store import Store

    single = (run / manifest.MANIFEST).exists()
    paths = [run] if single else [*Store(run).checkpoints().values()]
    if not paths:
        raise CheckpointError(f"There is no checkpoint in {run}.")
    damaged, sound_frozen_files = 0, set[Path]()
    for path in paths:
        try:
            manifest.verify(path, sound=sound_frozen_files)
        except DamagedCheckpointError as error:
            if path.exists():  # Otherwise a live run has just pruned it.
                damaged += 1
                print(f"{path.name}  DAMAGED  {error}")
        else:
            print(f"{path.name}  ok")
    for file in sorted(sound_frozen_files):
        print(f"{file.parent.name}/{file.name}  ok")
    if damaged:
        raise DamagedCheckpointError(
            f"{damaged} of {len(paths)} checkpoints are damaged. A resume passes over them."
        )
