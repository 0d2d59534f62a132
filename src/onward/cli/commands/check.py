import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class Command(TyperCommand):
    """Whatever follows a script is the script's, even `--steps` and `--help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        script = next((at for at, argument in enumerate(args) if argument.endswith(".py")), None)
        if script is not None and "--" not in args[: script + 2]:
            args = [*args[: script + 1], "--", *args[script + 1 :]]
        return super().parse_args(ctx, args)


def check(
    target: Annotated[
        str, typer.Argument(help="A bundled recipe's name, a YAML job, or a Python script.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The job's overrides, or the script's arguments.")
    ] = None,
    steps: Annotated[int, typer.Option(help="How many steps to run.")] = 12,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Test in a few steps that a job repeats and resumes exactly.

    It runs in a scratch folder: straight, again, and with a restart in a fresh process. If the
    runs differ, it names the first difference and its likely cause, and exits with 1.

    \b
    Examples:
      onward check digits
      onward check my_job.yaml training.batch_size=8
      onward check --steps 40 train.py --its-own-option 3
    """
    from onward import audit

    report = audit.check(
        target, arguments or (), steps=steps, progress=lambda text: print(text, file=sys.stderr)
    )
    print(json.dumps({"ok": report.ok, **asdict(report)}) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)
