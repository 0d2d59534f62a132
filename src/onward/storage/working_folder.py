"""The run folder on this machine in which one rank of a job works on a stored run.

Rank 0's has the whole run, with stand-ins for the checkpoints' files. Another rank's has those
stand-ins, and what that rank writes.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.naming import STEP_NAME
from onward.errors import CheckpointError, DamagedCheckpointError, WriteError, known_as, warn
from onward.files import remove, replace_file
from onward.location import Url
from onward.runfolder.folder import RunFolder
from onward.runfolder.stacks import stalled_starts
from onward.stand_ins import Source, note_in, served_by, write_stand_in
from onward.storage.bucket import Bucket, Missing
from onward.storage.commits import Commits
from onward.storage.downloads import Downloads
from onward.storage.head import Head
from onward.storage.index import UNKNOWN_RANK, Entry, Index, Writer, decode_entry, is_saved_state
from onward.storage.lease import Lease
from onward.storage.parallel import in_parallel
from onward.storage.scratch import scratch_for_job
from onward.storage.snapshot import Snapshot
from onward.storage.stored_run import Stored, lost_index, read_index, read_run
from onward.storage.uploads import File, Uploaded, Uploads


class WorkingFolder:
    """Rank 0 calls `take_lease`. Then every rank calls `fill` with its result."""

    def __init__(self, url: Url, rank: int, stack: ExitStack) -> None:
        self.url, self._rank, self._stack = url, rank, stack
        self.bucket = stack.enter_context(Bucket(url))
        self._lease: Lease | None = None
        self._snapshots, self.is_filled = count(), False
        self.await_uploads: Callable[[], None] = lambda: None

    @property
    def lease_error(self) -> Exception | None:
        return None if self._lease is None else self._lease.error

    def take_lease(self) -> Head:
        self._lease = Lease(self.bucket, self.url)
        return self._lease.head

    def release(self) -> None:
        if self._lease is not None:
            self._lease.release()

    def fill(self, head: Head) -> None:
        """Make the folder, with this rank's part of the run that `head` names."""
        bucket, url, stack = self.bucket, self.url, self._stack
        try:
            index = read_index(bucket, url, head.index)
        except Missing:
            raise lost_index(url, head.index, "is missing") from None
        self._scratch = stack.enter_context(scratch_for_job(url))
        # Loggers name a run after its folder.
        self.folder = RunFolder(self._scratch / "run" / url.name[:60])
        self.folder.path.mkdir(parents=True)
        stack.enter_context(known_as(self.folder.path, str(url)))
        stack.enter_context(served_by(Source(self._bring), self.folder.path))
        self._downloads = Downloads(bucket, Stored(url, index))
        self._uploads = Uploads(bucket, url, Writer(head.run, head.job), self._rank)
        if self._lease is not None:
            self.commits = Commits(bucket, url, self._lease, index)
        self._download(index)
        self.is_filled = True

    def _download(self, index: Index) -> None:
        saved = [*filter(is_saved_state, index)]
        self._downloads.lay_out(self.folder.path, saved)
        # Pruning reads these, and must not need the store.
        in_parallel(self._fetch_manifest, [name for name in saved if name.endswith(MANIFEST)])
        own = [name for name, entry in index.items() if self._is_own(name, entry)]
        damage = in_parallel(lambda name: self._salvage(name, index[name]), own)
        for name, problems in zip(own, damage, strict=True):
            if problems:
                warn(f"{self.url / name} is damaged: {problems[0]}. That part of it is lost.")

    def _is_own(self, name: str, entry: Entry) -> bool:
        """Another rank goes on with the files that it may have written. But rank 0 alone rewinds
        those of later steps."""
        may_be_mine = entry.rank == self._rank or (
            entry.rank == UNKNOWN_RANK and name.startswith("results/")
        )
        goes_on_with_it = may_be_mine and not STEP_NAME.search(name)
        return not is_saved_state(name) and (self._rank == 0 or goes_on_with_it)

    def _fetch_manifest(self, name: str) -> None:
        with suppress(DamagedCheckpointError):  # A resume that needs it says so.
            self._bring(self.folder.path / name)

    def _salvage(self, name: str, entry: Entry) -> list[str]:
        path = self.folder.path / name
        if not (problems := self._downloads.fetch(entry, path, salvage=True)):
            self._uploads.note_download(name, path, entry)
        elif not path.stat().st_size:
            path.unlink()
        return problems

    def _bring(self, path: Path) -> None:
        name = path.relative_to(self.folder.path).as_posix()
        entry = decode_entry(note) if (note := note_in(path)) else self._written_elsewhere(name)
        self._downloads.fetch(entry, path)
        self._uploads.note_download(name, path, entry)

    def _written_elsewhere(self, name: str) -> Entry:
        self.await_uploads()
        run = read_run(self.bucket, self.url)
        if run is None or name not in run.index:
            raise CheckpointError(f"{self.url / name} is another rank's, and isn't in the store.")
        return run.index[name]

    def checkpoint_files(self) -> dict[str, bytes | None]:
        """The names of the checkpoints' files, each manifest with its content, for `follow`."""
        files = filter(Path.is_file, self._saved_files())
        return {
            path.relative_to(self.folder.path).as_posix(): (
                path.read_bytes() if path.name == MANIFEST and note_in(path) is None else None
            )
            for path in files
        }

    def follow(self, checkpoint_files: dict[str, bytes | None]) -> None:
        """On another rank, take on rank 0's `checkpoint_files`, so that both prune the same."""
        root = self.folder.path
        wanted = {(root / name).parent for name in checkpoint_files}
        for path in {*self.folder.store.checkpoints().values()} - wanted:
            remove(path)
        for name, manifest in checkpoint_files.items():
            if (root / name).exists():
                continue
            if manifest is not None:
                replace_file(root / name, [manifest], flush=False)
            elif not name.endswith(MANIFEST):
                write_stand_in(root / name)
        self.note_files()

    def _saved_files(self) -> list[Path]:
        store = self.folder.store
        return [*store.folder.glob("[!.]*/[!.]*"), *store.frozen.glob("[!.]*")]

    def note_files(self) -> None:
        """Expect the files that are there now. Call this after the job has added or pruned some."""
        self._expected = self._vital_files()

    def _vital_files(self) -> set[Path]:
        folder = self.folder
        own = (folder.path, folder.config, folder.log)
        return {*self._saved_files(), *folder.attempt_paths(), *filter(Path.exists, own)}

    def require_all_files(self) -> None:
        """Raise if files are gone, as when the cache is cleared, or they would leave the store."""
        if lost := self._expected - self._vital_files():
            raise WriteError(
                f"{min(lost)} was deleted while the job ran. The run in {self.url} is as it was at "
                "the last upload. To go on, start the job again."
            )

    def snapshot(self, step: int | None) -> Snapshot:
        snapshot = Snapshot(self.folder, self._scratch / f"snapshot-{next(self._snapshots)}", step)
        self.require_all_files()
        return snapshot

    def upload(self, snapshot: Snapshot) -> Uploaded:
        files = snapshot.files()
        if self._rank:
            files = {name: file for name, file in files.items() if not _is_rank_0s(name, file)}
        uploaded = self._uploads.upload(files)
        snapshot.require_whole()
        return uploaded

    def store_stacks(self) -> None:
        """Upload only the stacks, for a start that stalled before its folder was in order."""
        root = self.folder.path
        stalls = stalled_starts(root).values()
        paths = {it.relative_to(root).as_posix(): it for stall in stalls for it in stall.iterdir()}
        if new := {name: File(paths[name]) for name in paths.keys() - self.commits.index.keys()}:
            self.commits.commit(Uploaded(self.commits.index | self._uploads.upload(new).files), [])

    def free_space(self) -> None:
        """The log and the results stay, for the script to go on with."""
        remove(self.folder.store.folder)
        remove(self.folder.store.frozen)


def _is_rank_0s(name: str, file: File) -> bool:
    """Whether rank 0 lists it, although other ranks have a file of that name. If each listed its
    stand-ins, rank 0 would hear of every file from every rank."""
    if not is_saved_state(name):
        return name.startswith("stacks/")
    return name.endswith(MANIFEST) or (file.path.exists() and note_in(file.path) is not None)
