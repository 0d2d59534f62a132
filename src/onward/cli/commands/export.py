from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Weights(StrEnum):
    newest = "newest"
    best = "best"
    average = "average"


def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or one checkpoint.")],
    file: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    weights: Annotated[Weights, typer.Option(help="Which weights to take.")] = Weights.newest,
) -> None:
    """Write a run's weights and training record as one safetensors file.

    Example: onward export runs/digits digits.safetensors --weights best
    """
    from onward.weights import export

    stats = export(run, file, weights.value)
    print(f"Wrote {file}: the {weights.value} weights, after {stats.iterations} iterations.")
