"""Onward's errors and warnings. Each names its cause, so the command shows no traceback."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

__all__ = [
    "CheckpointError",
    "DamagedCheckpointError",
    "DivergenceWarning",
    "InputError",
    "MissingExtraError",
    "NonFiniteError",
    "OnwardError",
    "OnwardWarning",
    "StorageError",
    "WriteError",
    "needs_extra",
    "some",
    "suggest",
    "warn",
]


class OnwardError(Exception):
    """The base of every error that Onward raises on purpose."""


class InputError(OnwardError, ValueError, TypeError):
    """A config, an argument, a dataset or a file has the wrong value or the wrong type."""


class NonFiniteError(OnwardError, FloatingPointError):
    """A loss, a gradient or a weight is NaN or infinite."""


class CheckpointError(OnwardError, RuntimeError):
    """A run folder or a checkpoint can't be used as asked."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint isn't what was written."""


class WriteError(OnwardError, OSError):
    """A file could not be written."""


class StorageError(OnwardError, OSError):
    """An object store has refused a request, or could not be reached."""


class MissingExtraError(OnwardError, ImportError):
    """An optional dependency isn't installed."""


class OnwardWarning(UserWarning):
    """The run goes on, but not quite as one might assume."""


class DivergenceWarning(OnwardWarning):
    """A resumed run didn't repeat what it had done before."""


def warn(message: str, category: type[OnwardWarning] = OnwardWarning) -> None:
    """Warn once for the whole job: every rank reaches the same warnings."""
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(shown(message), category, stacklevel=2)


def tell(message: str) -> None:
    """A notice that is no warning, from any thread. It keeps out of what a command prints."""
    with suppress(OSError, ValueError):
        print(shown(message), file=sys.stderr, flush=True)


_names: dict[str, str] = {}


def shown(text: object) -> str:
    """With each local copy called by the name that the user knows it by."""
    text = str(text)
    for path, name in [*_names.items()]:
        text = text.replace(path, name)
    return text


@contextmanager
def known_as(path: os.PathLike[str], name: str) -> Iterator[None]:
    """Within the block, messages say `name` for `path`. A WriteError is about the disk itself."""
    _names[os.fspath(path)] = name
    try:
        yield
    except (CheckpointError, InputError) as error:
        error.args = tuple(shown(it) if isinstance(it, str) else it for it in error.args)
        raise
    finally:
        del _names[os.fspath(path)]


_changes: ContextVar[tuple[list[str], bool]] = ContextVar("changes")


def warn_of_change(message: str) -> None:
    """Warn of something that a resume does differently, so that it promises no equal bits."""
    collected, intended = _changes.get(([], False))
    collected.append(message)
    if not intended:
        warn(message)


@contextmanager
def collecting_changes(*, intended: bool = False) -> Iterator[list[str]]:
    """The messages of `warn_of_change` inside the block. `intended` ones are no warnings."""
    token = _changes.set(([], intended))
    try:
        yield _changes.get()[0]
    finally:
        _changes.reset(token)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest right name, or else all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"The module {error.name!r} is missing. It comes with Onward's {extra!r} extra: "
            f'pip install "onward[{extra}]" (in a clone of Onward: pip install ".[{extra}]").'
        ) from error
