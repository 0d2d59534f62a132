"""Where the files of frozen parameters are, which the checkpoints of a run share.

Each is named for its checksum, and so never changes.
"""

import os
import re
from pathlib import Path

from onward.errors import DamagedCheckpointError

FOLDER = "frozen"
REMEDY = (
    "Put a sound copy there. If the run never changed these parameters, the same job writes the "
    "same file again when it starts in another run_dir."
)


def name_for(checksum: str) -> str:
    return f"{checksum}.safetensors"


def is_frozen_file(name: str) -> bool:
    """As in a checkpoint's folder, no other name is ever opened, or deleted."""
    return bool(re.fullmatch(r"[0-9a-f]{32}\.safetensors", name))


def find(checkpoint: Path, name: str) -> Path:
    """The file in the checkpoint's run, or else in the checkpoint, which may have been moved."""
    # Both ways, since the run's checkpoints/ may be a link, and so may `checkpoint` itself.
    paths = Path(os.path.abspath(checkpoint)), checkpoint.resolve()  # noqa: PTH100
    runs = [path.parent.parent for path in paths]
    for folder in (*runs, checkpoint):
        if os.path.lexists(file := folder / FOLDER / name):
            return file
    if paths[0].parent.name == "checkpoints":
        raise DamagedCheckpointError(
            f"{runs[0] / FOLDER / name} is missing. It holds frozen parameters, which "
            f"save_frozen_once keeps out of the checkpoints. {REMEDY}"
        )
    raise DamagedCheckpointError(
        f"{checkpoint} lacks its frozen parameters: save_frozen_once has put them in "
        f"{FOLDER}/{name} in its run folder. Copy that file into {checkpoint / FOLDER}, or give "
        "the checkpoint where it lies in its run."
    )
