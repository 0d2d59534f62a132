"""Reading a `torch.save` file without running anything that it names.

Beside its tensors, a checkpoint often holds objects that `weights_only=True` refuses, such as a
Namespace of hyperparameters. torch's restricted unpickler still does the reading here, but each
name that it doesn't allow is bound to a stand-in. The name is only ever a key in torch's table:
nothing is imported or looked up by it, and a stand-in ignores all that it is given.
"""

import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from onward.errors import CheckpointError

MAX_PICKLE_BYTES = 2**28
"""The limit on the file's structure. The tensors' data doesn't count."""
MAX_NAMES = 1000

_UNREADABLE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    struct.error,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Unread:
    """Stands for any class or function that torch doesn't allow, and for whatever that makes."""

    def __new__(cls, *arguments: Any) -> "Unread":
        return _UNREAD

    def __call__(self, *arguments: Any) -> "Unread":
        return self

    def __setstate__(self, state: Any) -> None:
        pass


_UNREAD = object.__new__(Unread)


# torch puts items only into plain dicts and lists, so their subclasses have to become those.
class _SomeDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _SomeList:
    def __new__(cls, *arguments: Any) -> Any:
        return []


_FILLED_BY = {
    "SETITEM": _SomeDict,
    "SETITEMS": _SomeDict,
    "APPEND": _SomeList,
    "APPENDS": _SomeList,
}


def is_archive(path: Path) -> bool:
    """Whether the file begins as those that `torch.save` has written since torch 1.6."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def read_pickle(path: Path) -> Any:
    """What the file holds, with an `Unread` for each object that isn't plain data."""
    try:
        if not is_archive(path):
            return torch.load(path, map_location="cpu", weights_only=True)
        with zipfile.ZipFile(path) as archive:
            stand_ins = _stand_ins(path, archive)
            # A map spares the memory of all that isn't used. It can't serve a file packed anew.
            stored = all(it.compress_type == zipfile.ZIP_STORED for it in archive.infolist())
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=stored)
    except CheckpointError:
        raise
    except PermissionError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror}.") from None
    except _UNREADABLE as error:
        raise not_plain(path) from error


def not_plain(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged, or is neither a safetensors file nor a torch.save file of plain "
        "tensors. Onward reads with weights_only=True, so that a file can't run code. Where you "
        'trust the file, load it yourself and save {"model": model.state_dict()}.'
    )


def has_unread(tree: Any) -> bool:
    pending, seen = [tree], set()  # A pickle's list may hold itself.
    while pending:
        node = pending.pop()
        if node is _UNREAD:
            return True
        if isinstance(node, dict | list | tuple | set) and id(node) not in seen:
            seen.add(id(node))
            pending += [*node, *node.values()] if isinstance(node, dict) else node
    return False


def _stand_ins(path: Path, archive: zipfile.ZipFile) -> list[Any]:
    entry = archive.getinfo(f"{archive.namelist()[0].partition('/')[0]}/data.pkl")
    if entry.file_size > MAX_PICKLE_BYTES:
        raise CheckpointError(
            f"{path} has {entry.file_size:,} bytes besides its tensors; "
            f"the limit is {MAX_PICKLE_BYTES:,}."
        )
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if len(names) > MAX_NAMES:
        raise CheckpointError(
            f"{path} names {len(names):,} classes and functions; the limit is {MAX_NAMES:,}."
        )
    if not names:
        return []
    containers = _containers(archive.read(entry))
    # torch also wants to know the class of an object that is given a state, and an object that is
    # called: a nested class is pickled as the result of a call to getattr.
    known = [Unread, (_UNREAD, f"{__name__}._UNREAD")]
    return [*known, *((containers.get(name, _UNREAD), name) for name in names)]


def _containers(pickled: bytes) -> dict[str | None, type]:
    """The stand-in for each class whose objects the pickle fills with items. This follows the
    pickle's stack without building anything: an entry is the name that it came from, if any."""
    found: dict[str | None, type] = {}
    stack: list[str | None] = []
    marks: list[int] = []
    memo: dict[Any, str | None] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name == "GLOBAL":
            stack.append(str(argument).replace(" ", "."))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            if pickletools.markobject in opcode.stack_before:
                start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
            else:
                start = len(stack) - len(opcode.stack_before)
            origin = stack[start] if start < len(stack) else None
            stack[start:] = [origin] * len(opcode.stack_after)
            if opcode.name in _FILLED_BY:
                found[origin] = _FILLED_BY[opcode.name]
    return found
