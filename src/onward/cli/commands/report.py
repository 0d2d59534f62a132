from typing import Annotated

import typer


def report(
    runs: Annotated[list[str], typer.Argument(help="Run folders, or folders that hold runs.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="The HTML file to write.")
    ] = "report.html",
) -> None:
    """Write one self-contained HTML page of curves, configs and results. Runs are overlaid.

    Example: onward report runs/digits runs/digits-wide --output report.html
    """
    from onward.report import write_report

    write_report(runs, output)
    print(f"Wrote {output}.")
