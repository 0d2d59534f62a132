"""Writing a checkpoint, at once or in the background from a snapshot."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import xxhash

from onward import liveness
from onward.checkpoint.contents import MODEL, Contents
from onward.checkpoint.fingerprints import view_of
from onward.checkpoint.frozen_files import FOLDER
from onward.checkpoint.limits import skeleton_bytes
from onward.checkpoint.manifest import MANIFEST, MODEL_FILE, Manifest, state_file
from onward.checkpoint.tensorfile import serialize
from onward.distributed import World
from onward.errors import WriteError
from onward.files import commit, draft_of, remove, write_file, writing
from onward.stand_ins import write_stand_in

_Listings = tuple[dict[str, Any], dict[str, Any]]
"""A manifest's entries for some of the checkpoint's own files, and for frozen ones."""


def write_checkpoint(
    path: Path,
    contents: Contents,
    world: World,
    exempt: frozenset[str] = frozenset(),
    *,
    shares_disk: bool = True,
) -> None:
    """Write each rank's files into a draft, then commit it. If any rank fails, all raise.

    Of the model's tensors, only those named in `exempt` may hold non-finite values. Without a
    shared disk, each rank commits a folder of its own, with stand-ins for the others' files.
    """
    in_each_folder = world.on_first if shares_disk else world.on_all
    draft, frozen_folder = draft_of(path), path.parent.parent / FOLDER
    written: dict[str, Any] = {}

    def write_part() -> _Listings:
        contents.refuse_nonfinite(exempt)
        metadata = contents.record.to_metadata()
        files = {
            name: serialize(tensors, metadata, MODEL if name == MODEL_FILE else "")
            for name, tensors in contents.files.items()
            if tensors or contents.rank == 0  # Most replicas have no tensor of their own.
        }
        files[state_file(contents.rank, "json")] = iter([skeleton_bytes(contents.skeleton)])
        with writing(draft):
            draft.mkdir(parents=True, exist_ok=True)
        written.update({name: write_hashed(draft / name, it) for name, it in files.items()})
        return written, contents.frozen_files

    def seal(listings: _Listings) -> None:
        files, frozen = listings
        if not shares_disk:
            theirs = [draft / name for name in files.keys() - written.keys()]
            theirs += [
                frozen_folder / name for name in frozen.keys() - contents.frozen_files.keys()
            ]
            for file in filterfalse(Path.exists, theirs):
                write_stand_in(file)
        if absent := [name for name in files if not (draft / name).exists()]:
            raise WriteError(
                f"Rank 0 can't see {draft / absent[0]}, which another rank wrote. "
                "Put the run folder on a file system that all machines share."
            )
        for name in frozen:
            if not (file := frozen_folder / name).exists():
                raise WriteError(f"Step {contents.step} needs {file}, which has just been removed.")
        record, best = vars(contents.record), contents.best
        manifest = Manifest(contents.step, world.size, files, record, best, frozen=frozen)
        write_file(draft / MANIFEST, [manifest.to_bytes()])
        commit(path)

    try:
        in_each_folder(lambda: remove(draft))
        if shares_disk:
            world.combine(write_part, _joined, seal)
        else:
            world.on_all(partial(seal, world.combine(write_part, _joined)))
    except Exception:
        if world.rank == 0 or not shares_disk:
            with suppress(OSError):  # The first error is the one to report.
                remove(draft)
        raise


def _joined(first: _Listings, second: _Listings) -> _Listings:
    return first[0] | second[0], first[1] | second[1]


def write_hashed(path: Path, chunks: Iterable[bytes | memoryview]) -> dict[str, Any]:
    """Write a file, and return its entry for a manifest."""
    hasher, size = xxhash.xxh3_128(), 0

    def hashed() -> Iterator[bytes | memoryview]:
        nonlocal size
        for chunk in chunks:
            hasher.update(chunk)
            size += len(chunk)
            liveness.beat()
            yield chunk

    write_file(path, hashed())
    return {"bytes": size, "xxh3_128": hasher.hexdigest()}


class Snapshots:
    """Host copies of a state. The buffers are kept, because a copy into memory that was touched
    before is about ten times as fast as one into fresh memory."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}

    def take(self, contents: Contents) -> Callable[[], None]:
        """Point `contents` at copies of its tensors. Call the result before reading them."""
        spare, self._buffers = self._buffers, {}
        copies: dict[object, torch.Tensor] = {}
        pairs = []
        for file, tensors in contents.files.items():
            for name, tensor in tensors.items():
                layout, tied = (tensor.shape, tensor.dtype), view_of(tensor)
                if tied not in copies:
                    buffer = spare.pop((file, name), None)
                    if buffer is None or (buffer.shape, buffer.dtype) != layout:
                        buffer = torch.empty(
                            tensor.shape,
                            dtype=tensor.dtype,
                            device="cpu",
                            pin_memory=tensor.is_cuda,
                        )
                    copies[tied] = self._buffers[file, name] = buffer
                    pairs.append((buffer, tensor))
                tensors[name] = copies[tied]
        gpus = {tensor.device for _, tensor in pairs if tensor.is_cuda}
        for buffer, tensor in pairs:  # Last, since each copy pushes Python out of the CPU's caches.
            buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait


class Background:
    """One piece of work at a time on another thread, whose error reaches the caller."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error

        self.wait()
        # A daemon, so that a second Ctrl-C leaves at once. Half a draft harms nothing.
        self._thread = threading.Thread(target=guarded, name="onward-save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if error is not None:
            raise error
