from enum import StrEnum
from typing import Annotated

import typer


class Weights(StrEnum):
    newest = "newest"
    best = "best"
    average = "average"


def export(
    run: Annotated[str, typer.Argument(help="A run folder, or one checkpoint.")],
    file: Annotated[str, typer.Argument(help="The safetensors file to write.")],
    weights: Annotated[Weights, typer.Option(help="Which weights to take.")] = Weights.newest,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Write only what the run has trained or changed.")
    ] = False,
    extra: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Write this extra, such as a teacher, not the model."),
    ] = None,
) -> None:
    """Write a run's weights and training record as one safetensors file.

    Example: onward export runs/digits digits.safetensors --weights best
    """
    from onward.weights import export

    stats = export(run, file, weights.value, trainable=trainable, extra=extra)
    what = f"the {weights.value} weights" + ("" if extra is None else f" of {extra!r}")
    part = "the trained part of " if trainable else ""
    print(f"Wrote {file}: {part}{what}, after {stats.iterations} iterations.")
