"""From a Trainer's `run_dir` to a folder."""

import os
import re
from pathlib import Path

from onward.errors import InputError

# A scheme of one letter would be a Windows drive. fsspec chains schemes with "::".
_SCHEME = r"[A-Za-z][\w+.-]+(::[\w+.-]+)*"


def local_run_dir(run_dir: str | os.PathLike[str] | None) -> Path | None:
    if run_dir is None:
        return None
    # A Path has made one slash of the two.
    slashes = "//" if isinstance(run_dir, str) else "/"
    if re.match(f"{_SCHEME}:{slashes}", str(run_dir)):
        raise InputError(
            f"run_dir is the URL {str(run_dir)!r}, but a run can only live in a folder. Give a "
            "path on a local or mounted file system."
        )
    return Path(run_dir).expanduser().absolute()
