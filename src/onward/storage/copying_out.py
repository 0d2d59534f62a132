"""Copying a stored run, or a part of it, to plain files."""

from pathlib import Path

from onward.errors import InputError
from onward.files import replace_folder
from onward.location import Url
from onward.storage.bucket import Bucket
from onward.storage.downloads import Downloads
from onward.storage.parallel import in_parallel
from onward.storage.stored_run import find


def download(url: Url, target: Path) -> tuple[int, list[str]]:
    """Returns the number of bytes, and what was found damaged."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} exists already, and was left alone. Choose a new place.")
    with Bucket(url) as bucket:
        stored = find(bucket, url)
        downloads, asked = Downloads(bucket, stored), stored.name_of(url)
        if entry := stored.index.get(asked):
            downloads.fetch(entry, target / url.name if target.is_dir() else target)
            return entry.size, []
        prefix = f"{asked}/" if asked else ""
        names = [name for name in stored.index if name.startswith(prefix)]
        if not names:
            raise InputError(f"There is no run and no file at {url}.")
        with replace_folder(target.resolve()) as draft:

            def fetch(name: str) -> list[str]:
                path = draft / name.removeprefix(prefix)
                problems = downloads.fetch(stored.index[name], path, salvage=True)
                return [f"{name} is damaged: {problem}." for problem in problems[:1]]

            damage = [problem for problems in in_parallel(fetch, names) for problem in problems]
    return sum(stored.index[name].size for name in names), damage
