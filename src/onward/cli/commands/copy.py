import shlex
from pathlib import Path
from typing import Annotated

import typer


def copy(
    recipe: Annotated[str, typer.Argument(help="A bundled recipe's name.")],
    folder: Annotated[Path, typer.Argument(help="Where to put it. No file is ever replaced.")],
) -> None:
    """Copy a recipe and its code, as the start of your own project.

    Example: onward copy digits my_project
    """
    from onward.cli.copying import copy_recipe

    files = copy_recipe(recipe, folder.expanduser())
    print(*(f"Wrote {file}" for file in files), sep="\n")
    print(f"\nEdit them as you like, then: onward train {shlex.quote(str(files[0]))}")
