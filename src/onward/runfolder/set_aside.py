"""`set-aside/`: what Onward couldn't explain, and would otherwise have erased."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from onward.files import flush_to_disk, replace_file, writing

_BLOCK_BYTES = 2**20


class SetAside:
    """One numbered folder, laid out like the run folder. Nothing in it is ever overwritten."""

    def __init__(self, run_dir: Path, name: str = "") -> None:
        """Without a `name`, it is a new one."""
        unused = (f"set-aside/{number:06d}" for number in count(1))
        self.name = name or next(name for name in unused if not (run_dir / name).exists())
        self._run_dir, self.path = run_dir, run_dir / self.name

    def copy(self, path: Path) -> None:
        if path.is_file():
            with self._placing(path) as target, path.open("rb") as file:
                replace_file(target, iter(partial(file.read, _BLOCK_BYTES), b""))

    def move(self, path: Path) -> None:
        with self._placing(path) as target:
            shutil.move(path, target)

    @contextmanager
    def _placing(self, path: Path) -> Iterator[Path]:
        inside = path.is_relative_to(self._run_dir)
        wanted = self.path / (path.relative_to(self._run_dir) if inside else path.name)
        names = (wanted.with_name(wanted.name + (f"-{n}" if n else "")) for n in count())
        target = next(name for name in names if not name.exists())
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield target
        # The caller changes the original next, so this must be on disk first.
        for parent in target.parents:
            if parent.is_relative_to(self._run_dir):
                flush_to_disk(parent)
