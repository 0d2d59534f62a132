"""Writes reference/commands.md from the commands' own help. Run it after changing one."""

import inspect
import re
import textwrap
from enum import Enum
from pathlib import Path
from typing import Any

from typer.main import get_command

from onward.cli import _build_app

PAGE = Path(__file__).parent / "reference" / "commands.md"

INTRODUCTION = """\
<!-- docs/write_commands.py writes this page. Edit the commands' help, and run it again. -->

# Commands

`onward COMMAND --help` prints the same as this page, and `onward --version` prints the version.
`python -m onward` is the same program. A command that reads a run also takes the
[URL of a stored one](object-storage.md#reading-a-stored-run).
"""

FURTHER_READING = {
    "check": "[Checking a job](check.md)",
    "copy": "[Recipes](recipes.md)",
    "download": "[Runs in object storage](object-storage.md#moving-a-run)",
    "evaluate": "[Recipes](recipes.md)",
    "export": "[Checkpoints](checkpoints.md)",
    "generate": "[Recipes](recipes.md)",
    "inspect": "[Checkpoints](checkpoints.md)",
    "recipes": "[Recipes](recipes.md)",
    "replay": "[Steering a run](steering.md#replay)",
    "report": "[Monitoring](monitoring.md)",
    "status": "[Monitoring](monitoring.md)",
    "tokenize": "[Data](data.md#token-files)",
    "train": "[Config](config.md)",
    "verify": "[Checkpoints](checkpoints.md)",
}


def page() -> str:
    commands = sorted(get_command(_build_app()).commands.items())
    overview = ["| Command | What it does |", "|---|---|"]
    for name, command in commands:
        overview.append(f"| [`{name}`](#onward-{name}) | {command.help.splitlines()[0]} |")
    sections = [_section(name, command) for name, command in commands]
    return "\n".join([INTRODUCTION, *overview, "", *sections])


def _section(name: str, command: Any) -> str:
    text = inspect.cleandoc(command.help).replace("\b\n", "")
    prose, _, examples = text.replace("Examples:\n", "Example: ").partition("Example: ")
    arguments = [_label(one) for one in command.params if one.param_type_name == "argument"]
    options = ["[OPTIONS]"] if len(arguments) < len(command.params) else []
    parts = [
        f"## onward {name}",
        f"`{' '.join(['onward', name, *options, *arguments])}`",
        f"{prose.strip()}\nSee {FURTHER_READING[name]}.",
    ]
    if command.params:
        rows = ["| Argument or option | Meaning | Default |", "|---|---|---|"]
        rows += [
            f"| `{_label(one)}` | {_meaning(one)} | {_default(one)} |" for one in command.params
        ]
        parts.append("\n".join(rows))
    if examples:
        parts.append(f"```sh\n{textwrap.dedent(examples)}\n```")
    return "\n\n".join(parts) + "\n"


def _label(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        value += "..." if parameter.nargs == -1 else ""
        return value if parameter.required else f"[{value}]"
    flags = ", ".join(sorted(parameter.opts, key=len))
    return flags if parameter.is_flag else f"{flags} {value}"


def _meaning(parameter: Any) -> str:
    text = re.sub(r"--[\w-]+|\w+\.\w+=\S*\w", r"`\g<0>`", parameter.help)  # flags and overrides
    if not isinstance(parameter.default, Enum):
        return text
    *others, last = (f"`{choice}`" for choice in type(parameter.default))
    return f"{text} One of {', '.join(others)} and {last}."


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    return (
        "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
