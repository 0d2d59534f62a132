import json
import math
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from onward.cli.commands.export import Weights
from onward.cli.ranks import relaunch_on


def evaluate(
    run: Annotated[str, typer.Argument(help="A run folder, or one of its checkpoints.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Hydra overrides, such as training.batch_size=1.")
    ] = None,
    weights: Annotated[Weights, typer.Option(help="Which weights to score.")] = Weights.newest,
    warmup: Annotated[
        int, typer.Option(min=0, max=10_000, help="Batches to run before the timing starts.")
    ] = 5,
    batches: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Batches to time: by default 100, or fewer if slow."),
    ] = None,
    ranks: Annotated[
        int, typer.Option(min=1, help="Start this many ranks, for a model that needs them.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a saved run on its validation data, and time it. Nothing is written.

    Example: onward evaluate runs/digits --weights best
    """
    options = ["--weights", weights.value, "--warmup", str(warmup), *["--json"] * as_json]
    options += [] if batches is None else ["--batches", str(batches)]
    relaunch_on(ranks, "evaluate", run, *(overrides or []), *options)

    from onward.distributed import World
    from onward.yaml_jobs.saved_run import load_run, score

    with redirect_stdout(sys.stderr):  # Whatever the job prints mustn't get into the figures.
        job, config = load_run(run, weights.value, overrides or [])
        figures, timed = score(job, config, warmup=warmup, batches=batches)
    if World().rank != 0:
        return
    if as_json:
        about = {"step": job.state.step, "weights": weights.value, "timed_batches": timed}
        finite = {key: value if math.isfinite(value) else None for key, value in figures.items()}
        print(json.dumps(about | finite))
        return
    print(f"The {weights.value} weights of {run}, at step {job.state.step}.")
    print(f"Timings are of {timed} batches, after {warmup} to warm up.\n")
    for key, value in figures.items():
        print(f"{key:{max(map(len, figures))}}  {value:.6g}")
