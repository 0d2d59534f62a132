from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold runs.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML page of curves, configs and results. Runs are overlaid.

    Example: onward report runs/digits runs/digits-wide --output report.html
    """
    from onward.report import write_report

    write_report(runs, output)
    print(f"Wrote {output}.")
