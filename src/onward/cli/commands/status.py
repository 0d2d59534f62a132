from typing import Annotated

import typer

from onward.errors import InputError

_MOST_SECONDS = 86_400


def status(
    runs: Annotated[list[str], typer.Argument(help="Run folders, or folders that hold runs.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, or for a table a list of them.")
    ] = False,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="Sort by a logged key, a setting, or run, state, step, best, restarts or time.",
        ),
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Put the highest first.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep updating the output until Ctrl-C.")
    ] = False,
    interval: Annotated[float, typer.Option(help="The seconds between updates of --watch.")] = 2,
) -> None:
    """Show where a run stands and where its time went, or many runs as a table.

    It is safe to use while they train.

    \b
    Examples:
      onward status runs/digits
      onward status runs/sweep --sort validation/loss --watch
    """
    from onward.status import read_status
    from onward.status.sweep import holds_runs
    from onward.status.table import read_table

    if not 0 < interval <= _MOST_SECONDS:
        raise InputError(f"--interval must be above 0 and at most {_MOST_SECONDS:,} seconds.")
    is_table = len(runs) > 1 or sort is not None or holds_runs(runs[0])

    def read() -> str:
        found = read_table(runs, sort, reverse=reverse) if is_table else read_status(runs[0])
        return found.to_json() if as_json else str(found)

    if watch:
        from onward.cli.watching import keep_showing

        keep_showing(read, interval, for_a_program=as_json)
    else:
        print(read())
