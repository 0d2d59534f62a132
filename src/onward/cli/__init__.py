"""The `onward` command. It loads torch only inside the commands that need it."""

import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer

from onward import __version__
from onward.cli import commands
from onward.cli.output import escape_what_stdout_cannot_encode, print_error
from onward.errors import OnwardError, OnwardWarning

__all__ = ["main"]

_EXAMPLES = """\b
Examples:
  onward recipes
  onward train digits run_dir=runs/digits
  onward status runs/digits
  onward export runs/digits digits.safetensors
  onward copy digits my_project
  onward train my_project/digits.yaml training.max_steps=5000 --ranks 2
  onward check train.py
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
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # Each module in `commands` holds one command: the function of the same name. One that parses
    # its arguments in a way of its own also has a class `Command`.
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        app.command(cls=getattr(module, "Command", None))(getattr(module, found.name))
    return app


def _shorten_own_warnings() -> None:
    """They are about the job, so a file and a line of Onward's would only distract."""
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, OnwardWarning):
            return f"Warning: {message}\n"
        return usual_format(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning


def main() -> None:
    """Run the command in `sys.argv`. One of Onward's errors ends it with a message and code 1."""
    _shorten_own_warnings()
    escape_what_stdout_cannot_encode()
    try:
        _build_app()(prog_name="onward")
    except OnwardError as error:
        print_error(error)
        sys.exit(1)
