"""A checkpoint's table of contents, and the check of its files against it."""

import json
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from onward import liveness, stand_ins
from onward.checkpoint import frozen_files
from onward.checkpoint.limits import MAX_MANIFEST_BYTES, MAX_STATE_BYTES
from onward.errors import CheckpointError, DamagedCheckpointError, OnwardError

FORMAT = 2
MANIFEST = "manifest.json"
MODEL_FILE = "model.safetensors"
# Small enough to stay in the processor's cache between hashing and copying.
CHUNK_BYTES = 2**20


def state_file(rank: int, suffix: str) -> str:
    return f"state-{rank:05d}.{suffix}"


def is_data_file(name: str) -> bool:
    """These are the only names that are ever opened, so a manifest can't point anywhere else."""
    return bool(re.fullmatch(r"model\.safetensors|state-[0-9]{5}\.(json|safetensors)", name))


@dataclass(frozen=True)
class Manifest:
    step: int
    ranks: int
    files: dict[str, dict[str, Any]]
    """Each file's "bytes" and "xxh3_128"."""
    record: dict[str, Any]
    """The fields of TrainingStats."""
    best: dict[str, Any] | None
    """The "metric", "value" and "step" of the run's best score so far."""
    format: int = FORMAT
    frozen: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Like `files`, for the run's frozen files that this checkpoint needs."""

    def to_bytes(self) -> bytes:
        content = asdict(self)
        if not self.frozen:
            del content["frozen"]
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode()


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in making sense of `path` is damage, unless it is a lack of rights."""
    try:
        yield
    except (OnwardError, MemoryError):
        raise
    except PermissionError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror}.") from error
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DamagedCheckpointError(f"{path} is damaged: {str(cause)[:300]}.") from error


def _size(path: Path) -> int:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a link or a device, not a plain file")
    return status.st_size


def read_json(path: Path, max_bytes: int) -> Any:
    stand_ins.bring(path)
    with reading(path):
        if (size := _size(path)) > max_bytes:
            raise ValueError(f"it has {size:,} bytes, and the limit is {max_bytes:,}")
        return json.loads(path.read_bytes())


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and where its data begin, read without the library."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > min(MAX_STATE_BYTES, _size(path)):
            raise ValueError(f"its header claims {size:,} bytes")
        return dict(json.loads(file.read(size))), 8 + size


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = read_json(path, MAX_MANIFEST_BYTES)
    with reading(path):
        if content.pop("checksum", None) != _checksum(content):
            raise ValueError(f"its checksum is wrong (it gives format {content.get('format')})")
        if (version := content["format"]) > FORMAT:
            raise CheckpointError(
                f"{folder} has format {version}, and this Onward reads up to {FORMAT}. "
                "Upgrade Onward."
            )
        manifest = Manifest(**content)
        _check_fields(manifest)
    return manifest


def _check_fields(manifest: Manifest) -> None:
    for name in manifest.files:
        if not is_data_file(name):
            raise ValueError(f"it lists {name!r}, which is no file of a checkpoint")
    for name, listing in manifest.frozen.items():
        if not frozen_files.is_frozen_file(name) or type(listing["bytes"]) is not int:
            raise ValueError(f"it lists {name!r}, which is no frozen file")
    best_step = manifest.best["step"] if manifest.best is not None else 0
    if any(type(n) is not int or not 0 <= n < 2**63 for n in (manifest.step, best_step)):
        raise ValueError("a step in it is no whole number")
    if not 1 <= manifest.ranks <= len(manifest.files) or any(
        state_file(rank, "json") not in manifest.files for rank in range(manifest.ranks)
    ):
        raise ValueError("it doesn't list a state file for each rank")
    if not all(isinstance(value, int | float) for value in manifest.record.values()):
        raise ValueError("its training record holds something other than numbers")


def verify(folder: Path, sound: set[Path] | None = None) -> Manifest:
    """Check that each file has its size and checksum, and opens.

    `sound` collects the frozen files that have passed, so that a later call needn't read them.
    """
    verify_share(folder, manifest := read_manifest(folder), 0, 1, sound)
    return manifest


def verify_share(
    folder: Path, manifest: Manifest, rank: int, ranks: int, sound: set[Path] | None = None
) -> None:
    """Like `verify`, but only for the files that fall to `rank`, of that many `ranks`."""
    sound = set() if sound is None else sound
    for place, name in enumerate([*sorted(manifest.files), *sorted(manifest.frozen)]):
        # Each takes the files that it goes on to read, since it may have to fetch them.
        writer = re.match(r"state-([0-9]+)", name)
        if (int(writer[1]) if writer else place) % ranks != rank:
            continue
        if name in manifest.files:
            if not stand_ins.can_wait(folder / name):
                check_file(folder / name, manifest.files[name], manifest.format)
        elif (path := frozen_files.find(folder, name)) not in sound:
            try:
                check_file(path, manifest.frozen[name], manifest.format)
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(
                    f"{error} It holds frozen parameters. {frozen_files.REMEDY}"
                ) from error
            sound.add(path)


def check_file(path: Path, expected: dict[str, Any], version: int) -> None:
    stand_ins.bring(path)
    with reading(path):
        if (size := _size(path)) != expected["bytes"]:
            raise ValueError(f"it has {size} bytes instead of {expected['bytes']}")
        hasher, chunk = xxhash.xxh3_128(), memoryview(bytearray(CHUNK_BYTES))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(chunk):
                hasher.update(chunk[:count])
                liveness.beat()
        if hasher.hexdigest() != expected["xxh3_128"]:
            raise ValueError("its checksum is wrong")
        _check_opens(path, version)


def _check_opens(path: Path, version: int) -> None:
    if path.suffix == ".json":
        skeleton = read_json(path, MAX_STATE_BYTES)
        if not all(isinstance(skeleton.get(key), dict) for key in ("sections", "shards")):
            raise ValueError("it holds no sections")
        return
    try:
        safe_open(path, framework="numpy")  # which needs no torch
    except SafetensorError:
        if version > 1:
            raise
        read_header(path)  # The reader does without the library there.
