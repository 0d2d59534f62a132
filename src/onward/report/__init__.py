"""One self-contained HTML page about one or several runs. Nothing here needs torch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onward.errors import InputError
from onward.files import replace_file
from onward.location import Given, Url
from onward.report.curves import read_curves
from onward.report.page import RunView, render
from onward.report.results import gather_results
from onward.runfolder.folder import RunFolder
from onward.runfolder.reading import read_settings, reading_run
from onward.status.run import STATUS, status_of
from onward.status.sweep import find_runs, short_names
from onward.storage.copies import local_run, written_to

__all__ = ["write_report"]

MAX_RUNS = 100
_NEEDS = replace(STATUS, end_of_log=2**63, results=True)


def write_report(runs: Sequence[Given] | Given, output: Given) -> None:
    """Write one self-contained HTML page of curves, configs and results, as `onward report` does.

    Args:
        runs: a run folder, or a list of up to 100, as paths or URLs. A folder that holds runs
            stands for them all. They may still be training.
        output: the HTML file to write.
    """
    paths = find_runs([runs] if isinstance(runs, str | os.PathLike | Url) else runs)
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"A report takes 1 to {MAX_RUNS} runs, not {len(paths)}.")
    with ExitStack() as stack:
        folders = [stack.enter_context(local_run(path, _NEEDS)) for path in paths]
        target = stack.enter_context(written_to(output)).resolve()
        _check_output(target, folders)
        statuses = [*map(status_of, folders)]  # A wrong path fails before any long read.
        views: list[RunView] = []
        for name, folder, status in zip(short_names(paths), folders, statuses, strict=True):
            with reading_run(folder):
                results = gather_results(folder.results, share=1 / len(paths))
                settings, (curves, skipped) = read_settings(folder), read_curves(folder)
            views.append(RunView(len(views), name, status, settings, curves, skipped, results))
        replace_file(target, [render(views).encode(errors="backslashreplace")])


def _check_output(target: Path, folders: list[RunFolder]) -> None:
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is no file. Name the page to write, such as report.html.")
    inside = any(target.is_relative_to(folder.path.resolve()) for folder in folders)
    if inside and target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{target} is inside a run folder, so its name must end in .html.")
