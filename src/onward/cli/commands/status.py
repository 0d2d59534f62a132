from pathlib import Path
from typing import Annotated

import typer


def status(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a run stands and where its time went. Safe while it trains.

    Example: onward status runs/digits
    """
    from onward.status import read_status

    found = read_status(run)
    print(found.to_json() if as_json else found)
