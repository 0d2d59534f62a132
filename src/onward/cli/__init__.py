"""The `onward` command. It loads torch only inside the commands that need it."""

import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

from onward import __version__
from onward.cli import commands
from onward.errors import OnwardError, OnwardWarning

__all__ = ["main"]

_EXAMPLES = """Examples:

onward train digits run_dir=runs/digits

onward train my_job.yaml training.max_steps=5000 --ranks 2

onward status runs/digits

onward export runs/digits digits.safetensors
"""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onward {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch models. Kill a run at any instant: the same command resumes it exactly."""


def _build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        epilog=_EXAMPLES,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # Each module in `commands` holds one command: the function of the same name.
    for module in pkgutil.iter_modules(commands.__path__):
        app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))
    return app


def main() -> None:
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, OnwardWarning):
            return f"Warning: {message}\n"
        return usual_format(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
    try:
        _build_app()(prog_name="onward")
    except OnwardError as error:
        print("Error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        sys.exit(1)
