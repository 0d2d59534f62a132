"""The folder of a run's checkpoints: naming, committing, finding and pruning them."""

import re
import shutil
from collections.abc import Callable, Container
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from onward.checkpoint import frozen_files
from onward.checkpoint.manifest import (
    CHUNK_BYTES,
    MANIFEST,
    Manifest,
    read_manifest,
    state_file,
    verify,
)
from onward.checkpoint.naming import STEP_NAME, step_name
from onward.errors import CheckpointError, DamagedCheckpointError, InputError, warn
from onward.files import (
    DRAFT,
    REPLACED,
    TRASH,
    commit,
    draft_of,
    flush_to_disk,
    remove,
    replace_file,
    replace_folder,
    surviving,
    writing,
)

# Recipes that users have copied out take commit, draft_of and remove from here.
__all__ = ["Store", "commit", "draft_of", "is_checkpoint", "locate", "remove"]

_NAME = re.compile(rf"(?:{re.escape(REPLACED)})?{STEP_NAME.pattern}")


class Store:
    """The checkpoints of the run in `run_dir`, and the frozen files that they share."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.frozen = run_dir / frozen_files.FOLDER

    @classmethod
    def at(cls, path: Path) -> Self:
        """`path` is a run folder, or the folder of its checkpoints."""
        return cls(path.parent if path.name == "checkpoints" else path)

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def _names(self) -> list[str]:
        return [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []

    def checkpoints(self) -> dict[int, Path]:
        """The committed checkpoints by step, oldest first."""
        steps = {int(match[1]) for match in map(_NAME.fullmatch, self._names()) if match}
        return {step: surviving(self.path(step)) for step in sorted(steps)}

    def newest_sound(
        self, check: Callable[[Path], Manifest] = verify, found: dict[int, Path] | None = None
    ) -> tuple[Path, Manifest, dict[Path, str]] | None:
        """The newest checkpoint that passes `check`, with the newer ones that don't and why.

        None means that there are no checkpoints. If there are only damaged ones, this raises.
        """
        damaged: dict[Path, str] = {}
        for step, path in reversed((self.checkpoints() if found is None else found).items()):
            try:
                manifest = check(path)
                if manifest.step != step:
                    raise DamagedCheckpointError(f"{path} holds step {manifest.step}.")
            except DamagedCheckpointError as error:
                damaged[path] = str(error)
            else:
                return path, manifest, damaged
        if damaged:
            problems = dict.fromkeys(damaged.values())  # A frozen file's is every checkpoint's.
            raise DamagedCheckpointError(
                f"No checkpoint in {self.folder} is sound, and nothing was changed. "
                f"{' '.join(problems)} Restore a copy, or start again in another run_dir."
            )
        return None

    def copy_in(self, checkpoint: Path) -> None:
        """Give this run a checkpoint of another, which it then no longer needs."""
        manifest = verify(checkpoint)
        for name in manifest.frozen:  # First: the checkpoint must never be there without them.
            with frozen_files.find(checkpoint, name).open("rb") as file:
                replace_file(self.frozen / name, iter(partial(file.read, CHUNK_BYTES), b""))
        if manifest.frozen:
            flush_to_disk(self.frozen)
            flush_to_disk(self.frozen.parent)
        with replace_folder(self.path(manifest.step)) as draft:
            for name in (*manifest.files, MANIFEST):
                shutil.copyfile(checkpoint / name, draft / name)

    def set_aside(self, path: Path) -> Path:
        """Rename a damaged checkpoint, so that no later start tries it. Returns its new path."""
        names = (f"damaged-{path.name}" + (f"-{n}" if n else "") for n in count())
        target = next(self.folder / name for name in names if not (self.folder / name).exists())
        with writing(target):
            return path.rename(target)

    def tidy(self) -> None:
        """Clear away what a kill left half done."""
        for step, path in self.checkpoints().items():
            if path != self.path(step):
                with writing(path):
                    path.rename(self.path(step))
        for name in self._names():
            if name.startswith((DRAFT, REPLACED, TRASH)):
                remove(self.folder / name)
        for pattern in (f"{DRAFT}?????", ".*.safetensors.draft"):  # a save's, and copy_in's
            for draft in [*self.frozen.glob(pattern)]:
                remove(draft)

    def prune(self, keep: int, kept: Container[int]) -> None:
        """Delete all but the newest `keep` checkpoints and those of the steps in `kept`."""
        for step, path in list(self.checkpoints().items())[:-keep]:
            if step not in kept:
                # Renamed first, so that a kill leaves no half checkpoint under a proper name.
                trash = path.with_name(TRASH + path.name)
                with writing(path):
                    path.rename(trash)
                remove(trash)
        if unneeded := self._unneeded_frozen_files():
            if self.folder.exists():  # A power cut must not bring back a checkpoint that needs one.
                flush_to_disk(self.folder)
            for name in unneeded:
                remove(self.frozen / name)

    def _unneeded_frozen_files(self) -> set[str]:
        names = {*filter(frozen_files.is_frozen_file, (p.name for p in self.frozen.glob("*")))}
        # Also those that were set aside, or that the user has renamed to keep them.
        for entry in sorted(self._names(), reverse=True):
            if not names:
                break
            path = self.folder / entry
            may_be_checkpoint = STEP_NAME.search(entry) or (path / MANIFEST).exists()
            if may_be_checkpoint and path.is_dir() and not entry.startswith((DRAFT, TRASH)):
                try:
                    names -= read_manifest(path).frozen.keys()
                except CheckpointError:  # It may need any of them.
                    return set()
        return names


def is_checkpoint(folder: Path) -> bool:
    """Whether it is one of Onward's checkpoints, even one that has lost its manifest."""
    return (folder / MANIFEST).exists() or (folder / state_file(0, "json")).exists()


def locate(
    path: Path,
    *,
    best: bool = False,
    check: Callable[[Path], Manifest] = verify,
    look: Callable[[Callable[[], Any]], Any] = lambda question: question(),
) -> Path:
    """The checked checkpoint that `path` means: itself, or a run's newest or best. Reads only.

    Ranks that share the `check` must agree on what is on the disk. So each question about that goes
    through `look`, which can give all ranks the answer of one.
    """
    path = Path(look(partial(surviving, path)))
    if look(partial(is_checkpoint, path)):
        if best:
            raise InputError(f"{path} is one checkpoint. To choose the best, give the run folder.")
        check(path)
        return path
    store = Store.at(path)
    if (found := store.newest_sound(check, look(store.checkpoints))) is None:
        problem = "holds no checkpoint" if path.exists() else "doesn't exist"
        raise CheckpointError(f"{path} {problem}. Give a run folder or one of its checkpoints.")
    newest, manifest, damaged = found
    for problem in damaged.values():
        warn(f"{problem} Using {newest} instead.")
    if not best:
        return newest
    if manifest.best is None:
        raise CheckpointError(
            f"The run in {path} kept no best checkpoint. That needs training.best_metric "
            "or a stop criterion, and a finite value of that metric."
        )
    chosen: Path = look(partial(surviving, store.path(manifest.best["step"])))
    check(chosen)
    return chosen
