"""CSV files with a row for each step, which a resumed run leaves as an unbroken one would."""

from collections.abc import Mapping
from pathlib import Path

from onward.errors import warn
from onward.files import writing
from onward.runfolder.folder import RunFolder
from onward.runfolder.set_aside import SetAside
from onward.runfolder.table import Table


def add_row(run_dir: Path, name: str, step: int, values: Mapping[str, float]) -> None:
    """Add to results/`name`. Rows from `step` on, which a killed attempt left, go first."""
    table = Table(RunFolder(run_dir).results / name)
    with writing(table.path):
        if table.read_header():
            if (cut := table.find_cut(step)).foreign:
                _set_aside(run_dir, table, "ends with text that Onward didn't write")
            table.rewind(cut)
        else:
            if table.path.exists() and table.path.stat().st_size:
                _set_aside(run_dir, table, "is no UTF-8 table with commas, and starts anew")
            table.clear()
        table.add([(step, {key: str(value) for key, value in values.items()})], flush=True)


def _set_aside(run_dir: Path, table: Table, problem: str) -> None:
    (aside := SetAside(run_dir)).copy(table.path)
    warn(f"{table.path} {problem}. The file as it was is in {aside.path}.")
