import json
import math
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from onward.cli.ranks import relaunch_on


def replay(
    run: Annotated[str, typer.Argument(help="A run folder. The run may be live.")],
    step: Annotated[int, typer.Argument(help="The step, as the log numbers it.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Hydra overrides, such as data.path=/new/place.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(min=1, help="Start this many ranks. Equal bits need the run's number.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Redo a past step, and show its examples, losses and gradients. Nothing is written.

    Example: onward replay runs/gpt 1234
    """
    from onward.yaml_jobs.saved_config import saved_config

    config = saved_config(
        run, overrides or [], instead=f"call trainer.replay({step}) instead of fit()"
    )
    relaunch_on(ranks, "replay", run, str(step), *(overrides or []), *["--json"] * as_json)

    from onward.distributed import World
    from onward.yaml_jobs.build import build_job, make_trainer

    config.loggers = []
    with redirect_stdout(sys.stderr):  # Whatever the job prints mustn't get into the result.
        result = make_trainer(build_job(config), config).replay(step)
    if World().rank == 0:
        print(json.dumps(_as_json(result)) if as_json else result)


def _as_json(value: Any) -> Any:
    """Without the batches' data, and with null for what isn't finite."""
    if hasattr(value, "__dataclass_fields__"):
        value = {key: item for key, item in vars(value).items() if key != "data"}
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_as_json, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
