"""What `fork_from` names, and whether the new run's folder can take a fork of it."""

import os
from pathlib import Path

from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.naming import STEP_NAME
from onward.errors import CheckpointError, InputError, warn
from onward.location import Given, Location, Url, as_absolute
from onward.runfolder.folder import RunFolder
from onward.runfolder.lineage import read_lineage


def checked_source(fork_from: Given | None, run_dir: Location | None) -> Location | None:
    """It needn't exist any more, since a resume ignores it."""
    if fork_from is None:
        return None
    if not isinstance(fork_from, str | os.PathLike | Url) or not str(fork_from):
        raise InputError(f"fork_from must be the path of a run or a checkpoint, not {fork_from!r}.")
    source = as_absolute(fork_from)
    if run_dir is not None and _lies_in(run_dir, whole := _whole_of(source)):
        raise InputError(
            f"A fork is a new run, and never changes its parent. But run_dir, {run_dir}, lies in "
            f"{whole}, which it is to fork from. Choose a run_dir beside that."
        )
    return source


def _whole_of(source: Location) -> Location:
    """The run that `source` belongs to, or else itself."""
    if isinstance(source, Path):
        return source if (parent := run_of(source)) is None else parent.path
    if source.name == "checkpoints":
        return source.parent
    return source.parent.parent if source.parent.name == "checkpoints" else source


def _lies_in(inner: Location, outer: Location) -> bool:
    if isinstance(inner, Path) and isinstance(outer, Path):
        return inner.resolve().is_relative_to(outer.resolve())
    return isinstance(inner, Url) and isinstance(outer, Url) and inner.is_relative_to(outer)


def run_of(source: Path) -> RunFolder | None:
    """The run that `source` is or belongs to. None for a checkpoint that stands alone."""
    source = source.resolve()
    if source.name == "checkpoints" or source.parent.name == "checkpoints":
        source = source.parent if source.name == "checkpoints" else source.parent.parent
    elif (source / MANIFEST).exists():
        return None
    return folder if (folder := RunFolder(source)).exists() else None


def refuse_a_used_folder(folder: RunFolder, *, forking: bool) -> None:
    """For a folder without a checkpoint to resume. A fork that was killed before its first save
    has taken no step, and may begin again."""
    lineage = read_lineage(folder.path)
    if lineage and not forking:
        raise CheckpointError(
            f"{folder.path} holds a fork of {lineage[-1].parent}, but no checkpoint of its own. "
            "Give fork_from again, or choose another run_dir."
        )
    if not forking:
        return
    has_run = any(a.step > a.first_step or a.checkpoints for a in folder.attempts())
    if has_run or (not lineage and folder.log.exists() and folder.log.stat().st_size):
        raise CheckpointError(
            f"{folder.path} has no checkpoint to resume, but it holds the history of a run, which "
            "a fork would overwrite. Choose another run_dir."
        )


def warn_of_another_origin(folder: RunFolder, source: Location) -> None:
    """For a resume, which ignores `fork_from`. Runs go by their names, since they may be moved."""
    own, whole = read_lineage(folder.path)[-1:], _whole_of(source)
    names = {source.name, whole.resolve().name if isinstance(whole, Path) else whole.name}
    step = int(named[1]) if (named := STEP_NAME.fullmatch(source.name)) else None
    if own and Path(own[0].parent).name in names and step in (None, own[0].step):
        return
    if not own or isinstance(source, Url) or source.exists():
        warn(
            f"fork_from is ignored: {folder.path} already holds a run, which is no fork of "
            f"{source}. That run is resumed. For a new fork, choose another run_dir."
        )
