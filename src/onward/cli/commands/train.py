from typing import Annotated

import typer

from onward.cli.ranks import relaunch_on


def train(
    recipe: Annotated[str, typer.Argument(help="A recipe's name, a YAML file, or a run folder.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Hydra overrides, such as training.max_steps=500.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(min=1, help="Start this many ranks on this machine, through torchrun.")
    ] = 1,
) -> None:
    """Train a recipe or your own YAML job. The same command resumes it.

    \b
    Examples:
      onward train digits run_dir=runs/digits training.max_steps=500
      onward train my_job.yaml optimizer.lr=1e-3 'loggers=[csv,tensorboard]' --ranks 2
      onward train runs/digits training.max_steps=2000
    """
    from onward.yaml_jobs.compose import compose

    overrides = overrides or []
    config = compose(recipe, overrides)  # A mistake in it is reported once, and before torch loads.
    relaunch_on(ranks, "train", recipe, *overrides)

    from onward.yaml_jobs.build import build_job, make_trainer

    make_trainer(build_job(config), config).fit()
