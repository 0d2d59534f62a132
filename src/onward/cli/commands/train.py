from typing import Annotated

import typer

from onward.cli.ranks import is_srun_task, relaunch_on
from onward.cli.restarts import as_supervised, supervise


def train(
    recipe: Annotated[str, typer.Argument(help="A recipe's name, a YAML file, or a run folder.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Hydra overrides, such as training.max_steps=500.")
    ] = None,
    ranks: Annotated[
        int, typer.Option(min=1, help="Start this many ranks on this machine, through torchrun.")
    ] = 1,
    restarts: Annotated[
        int, typer.Option(min=0, help="How many times to restart after a crash or a hang.")
    ] = 0,
) -> None:
    """Train a recipe or your own YAML job. The same command resumes it.

    \b
    Examples:
      onward train digits run_dir=runs/digits training.max_steps=500
      onward train my_job.yaml optimizer.lr=1e-3 'loggers=[csv,tensorboard]' --ranks 2
      onward train runs/digits training.max_steps=2000
      onward train gpt training.hang_timeout_minutes=10 --restarts 5
    """
    from onward.yaml_jobs.compose import compose
    from onward.yaml_jobs.saved_config import begun_with_older_defaults

    overrides = overrides or []
    config = compose(recipe, overrides)  # A mistake in it is reported once, and before torch loads.
    if saved := begun_with_older_defaults(recipe, config):
        typer.echo(f"The defaults of {recipe} have changed since. This run keeps those in {saved}.")
        recipe = str(saved)
        config = compose(recipe, overrides)
    if restarts:
        arguments = ["train", f"--ranks={ranks}", recipe, *overrides]
        raise typer.Exit(supervise(arguments, config.run_dir, restarts))
    relaunch_on(ranks, "train", recipe, *overrides)

    with as_supervised():
        from onward.distributed.rendezvous import part_from_other_runs
        from onward.distributed.setup import setup
        from onward.yaml_jobs.build import build_job, make_trainer

        if is_srun_task():  # A recipe's ranks may share their work, and its model may be sharded.
            setup(config.training)
            part_from_other_runs(config.run_dir)
        make_trainer(build_job(config), config).fit()
