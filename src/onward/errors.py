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
    """Give a warning on rank 0 only, so that one which every rank reaches is shown once."""
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(shown(message), category, stacklevel=2)


def tell(message: str) -> None:
    """Print a notice from any thread. It goes to stderr, to stay out of a command's output."""
    with suppress(OSError, ValueError):
        print(shown(message), file=sys.stderr, flush=True)


_names: dict[str, str] = {}


def shown(text: object) -> str:
    """`text`, with the path of each local copy of a stored run replaced as `known_as` says."""
    text = str(text)
    for path, name in [*_names.items()]:
        text = text.replace(path, name)
    return text


@contextmanager
def known_as(path: os.PathLike[str], name: str) -> Iterator[None]:
    """Within the block, messages say `name` for `path`. A `WriteError` keeps the path, since it is
    about the local disk."""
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
    """A sentence for a message, which offers the `known` name nearest to `wrong`, or else all."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def some(names: Iterable[object], most: int = 5) -> str:
    """At most `most` of `names` for a message, as in "a, b, c and 4 more"."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module inside the block into a `MissingExtraError`, whose message has the
    command that installs Onward's `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"The module {error.name!r} is missing. It comes with Onward's {extra!r} extra: "
            f'pip install "onward[{extra}]" (in a clone of Onward: pip install ".[{extra}]").'
        ) from error
