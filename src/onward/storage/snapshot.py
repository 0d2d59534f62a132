"""A working folder as it was at one moment, while the job goes on changing it.

The upload of a snapshot may take long. What it stores must still be a folder that a kill could
have left, or the next start would doubt its history.
"""

import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from onward.checkpoint.naming import STEP_NAME
from onward.errors import WriteError
from onward.files import DRAFT, TRASH, writing
from onward.runfolder.folder import RunFolder
from onward.storage.uploads import File

_UNFINISHED = (f"{DRAFT}*", ".*.draft", f"{TRASH}*")


class Snapshot:
    def __init__(self, folder: RunFolder, place: Path, step: int | None) -> None:
        """No save may be under way. Results that come after `step` are left out."""
        self._folder, self._place, self._step = folder, place, step
        self._log_bytes = folder.log.stat().st_size if folder.log.exists() else 0
        self._held = [folder.store.folder, folder.store.frozen, *folder.attempt_paths()[-1:]]
        with writing(place):
            for path in filter(Path.exists, self._held):
                copy = place / path.relative_to(folder.path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                if path.is_dir():  # Links keep the files from being pruned, at no cost.
                    ignore = shutil.ignore_patterns(*_UNFINISHED)
                    shutil.copytree(path, copy, copy_function=os.link, ignore=ignore)
                else:
                    shutil.copyfile(path, copy)
        own = filter(Path.exists, (folder.path, folder.config, folder.log))
        self._vital = [*own, *(place / name for name in self._walk(place))]

    def require_whole(self) -> None:
        """Raise if a vital file is gone. Others may be too, and must not leave the store."""
        if lost := [path for path in self._vital if not path.exists()]:
            raise WriteError(f"{lost[0]} was deleted while the job ran. To go on, start it again.")

    def files(self) -> dict[str, File]:
        """The files to upload. Those without a copy here are live, and a resume rewinds them."""
        root = self._folder.path
        files = {name: File(root / name) for name in self._walk(root)}
        if (log := self._folder.log.name) in files:
            files[log] = File(root / log, self._log_bytes)
        return files | {name: File(self._place / name) for name in self._walk(self._place)}

    def discard(self) -> None:
        shutil.rmtree(self._place, ignore_errors=True)

    def _walk(self, top: Path, prefix: str = "") -> Iterator[str]:
        """Links are left out, since they may lead to anything on this machine."""
        try:
            entries = [*os.scandir(top)]
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            if not self._belongs(name := prefix + entry.name) or Path(entry) in self._held:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(Path(entry), f"{name}/")
            elif entry.is_file(follow_symlinks=False):
                yield name

    def _belongs(self, name: str) -> bool:
        own = name.rpartition("/")[2]
        if own.startswith("."):
            return name != ".lock" and not any(fnmatch(own, pattern) for pattern in _UNFINISHED)
        match = STEP_NAME.search(own) if name.startswith("results/") else None
        return match is None or self._step is None or int(match[1]) <= self._step
