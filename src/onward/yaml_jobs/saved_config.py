"""The config of a run that `onward train` made, for the commands that build its job again."""

import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from onward import recipes
from onward.errors import CheckpointError
from onward.location import Given, Url, as_location
from onward.runfolder.folder import RunFolder
from onward.storage.copies import local_copy
from onward.text import read_text
from onward.yaml_jobs.compose import compose, made_by_a_script
from onward.yaml_jobs.yamlfile import MAX_YAML_BYTES, read_yaml


def saved_config(run: Given, overrides: Sequence[str], *, instead: str) -> DictConfig:
    """`run` may also be one of its checkpoints. `instead` says what a script's author can do."""
    with local_copy(run) as path:
        return _saved_config(path.resolve(), overrides, instead)


def begun_with_older_defaults(recipe: str, config: DictConfig) -> Path | None:
    """The saved config of the run in `run_dir`, if an earlier revision of this bundled recipe began
    it. The same command must go on with that run, whatever the recipe's defaults are now."""
    if recipe not in recipes.bundled() or "revision" not in config or config.run_dir is None:
        return None
    if isinstance(run_dir := as_location(config.run_dir), Url):
        return None
    if not (path := RunFolder(run_dir).config).is_file():
        return None
    saved = read_yaml(path)
    older = saved.get("build") == config.build and saved.get("revision", 1) != config.revision
    return path if older else None


def _saved_config(run: Path, overrides: Sequence[str], instead: str) -> DictConfig:
    folder = RunFolder(run.parent.parent if run.parent.name == "checkpoints" else run)
    if not folder.config.is_file():
        problem = "is no run folder: it has no config.yaml" if run.exists() else "doesn't exist"
        raise CheckpointError(f"{run} {problem}. Give the run_dir of an `onward train`.")
    # `onward train` always records this key, even when it is empty.
    if not re.search(r"^code_dir:", read_text(folder.config, max_bytes=MAX_YAML_BYTES), re.M):
        raise made_by_a_script(folder.path, f"In that script, {instead}.")
    return compose(str(folder.config), overrides)
