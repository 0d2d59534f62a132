"""Storing the parameters that don't train once for the run, and not in each checkpoint."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.contents import EXTRAS, MODEL, Contents, Place
from onward.checkpoint.fingerprints import fingerprint, for_reading, view_of
from onward.checkpoint.frozen_files import name_for
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.tensorfile import serialize
from onward.checkpoint.writer import write_hashed
from onward.files import DRAFT, flush_to_disk, remove, writing


@dataclass(frozen=True)
class _File:
    listing: dict[str, Any]
    """Its entry in a manifest."""
    fingerprints: frozenset[str]
    """Its tensors are named by these, so equal ones, such as tied weights, are stored once."""
    stamp: tuple[int, int] | None


class FrozenWriter:
    """One rank's frozen files.

    Nothing here takes a frozen parameter to be constant. A checkpoint refers to a file only for a
    tensor whose fingerprint is in it, and holds any other itself.
    """

    def __init__(self, folder: Path, exempt: frozenset[str]) -> None:
        """`exempt` names the model's tensors that may hold non-finite values."""
        self._folder, self._exempt = folder, exempt
        self._files: dict[str, _File] = {}
        self._at_last_save: dict[tuple[str, str], str] = {}

    def start(self, modules: Contents, resumed: Checkpoint | None, ranks: int) -> None:
        """Store what is frozen before the first step, so that no save has to wait for that."""
        places = None
        if resumed is not None and modules.rank < resumed.manifest.ranks:
            places = resumed.frozen_places(modules.rank)
            held = defaultdict(set)
            for of_file in (places or {}).values():
                for name, stored_as in of_file.values():
                    held[name].add(stored_as)
            for name, fingerprints in held.items():
                self._note(name, resumed.manifest.frozen[name], frozenset(fingerprints))
        if resumed is not None and places is not None and _has_shards_of(resumed, modules, ranks):
            # What that checkpoint holds itself was moving, and probably still is.
            self._remember(modules, _fingerprints(modules))
        else:
            self.store(modules)

    def store(self, contents: Contents) -> None:
        """Take the frozen tensors out of `contents`, but for those that have moved since the last
        save. New ones are written at once from the live memory, so they need no snapshot."""
        self._forget_touched_files()
        fingerprints = _fingerprints(contents)
        self._refer(contents, fingerprints)
        at_rest = {
            place: found
            for place, found in fingerprints.items()
            if contents.holds(place)
            and self._at_last_save.get(contents.frozen[place], found) == found
        }
        if at_rest:
            self._write_new(contents, at_rest)
        self._remember(contents, fingerprints)
        # The others may be pruned after this save.
        self._files = {k: file for k, file in self._files.items() if k in contents.frozen_files}

    def leave_out_stored(self, contents: Contents) -> None:
        """Like `store`, but it writes nothing, since these contents may never be saved."""
        self._forget_touched_files()
        self._refer(contents, _fingerprints(contents))

    def _forget_touched_files(self) -> None:
        """A file that was deleted or written to while the job ran is then made again."""
        for name, file in [*self._files.items()]:
            if file.stamp is None or file.stamp != self._stamp(name):
                del self._files[name]

    def _remember(self, contents: Contents, fingerprints: Mapping[Place, str]) -> None:
        self._at_last_save = {contents.frozen[place]: it for place, it in fingerprints.items()}

    def _refer(self, contents: Contents, fingerprints: Mapping[Place, str]) -> None:
        contents.expect_frozen_files()
        stored = {found: name for name, file in self._files.items() for found in file.fingerprints}
        for place, found in fingerprints.items():
            if (name := stored.get(found)) and contents.holds(place):
                contents.refer(place, name, found, self._files[name].listing)

    def _write_new(self, contents: Contents, fingerprints: Mapping[Place, str]) -> None:
        # These stay in the checkpoint, whose writer refuses them.
        nonfinite = {(MODEL, key) for key in contents.nonfinite_weights(but=self._exempt)}
        # A file for each module, so that a teacher's can be pruned if it turns out to move.
        sections = dict.fromkeys(contents.frozen[place][0] for place in fingerprints)
        for section in sections:
            tensors = {
                found: for_reading(contents.tensor(place))
                for place, found in fingerprints.items()
                if contents.frozen[place][0] == section
                and contents.frozen[place] not in nonfinite
                and contents.holds(place)
            }
            if tensors:
                self._write(tensors, section, contents.rank)
                self._refer(contents, fingerprints)

    def _write(self, tensors: Mapping[str, torch.Tensor], section: str, rank: int) -> None:
        # With the rank in it, two ranks whose shards are equal don't write over each other.
        chunks = serialize(tensors, {"rank": str(rank)}, section)
        draft = self._folder / f"{DRAFT}{rank:05d}"
        try:
            with writing(self._folder):
                self._folder.mkdir(exist_ok=True)
                listing = write_hashed(draft, chunks)
                name = name_for(listing["xxh3_128"])
                draft.replace(self._folder / name)
        except Exception:
            with suppress(OSError):  # The first error is the one to report.
                remove(draft)
            raise
        flush_to_disk(self._folder)
        self._note(name, listing, frozenset(tensors))

    def _note(self, name: str, listing: dict[str, Any], fingerprints: frozenset[str]) -> None:
        self._files[name] = _File(listing, fingerprints, self._stamp(name))

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = (self._folder / name).lstat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _has_shards_of(resumed: Checkpoint, modules: Contents, ranks: int) -> bool:
    """Whether the frozen parameters lie on the ranks as they did then."""
    sections = {MODEL, *(name for name in resumed.sections() if name.startswith(EXTRAS))}
    before = {name: cuts for section in sections for name, cuts in resumed.cuts(section).items()}
    return resumed.manifest.ranks == ranks and before == modules.cuts


def _fingerprints(contents: Contents) -> dict[Place, str]:
    views = {place: view_of(contents.tensor(place)) for place in contents.frozen}
    distinct = {view: place for place, view in views.items()}
    found = {view: fingerprint(contents.tensor(place)) for view, place in distinct.items()}
    return {place: found[view] for place, view in views.items()}
