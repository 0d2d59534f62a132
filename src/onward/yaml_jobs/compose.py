"""From a recipe's name or a YAML file, and overrides, to a checked config."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, errors

from onward import recipes
from onward.conf import (
    TrainingConf,
    as_stop_conf,
    as_training_conf,
    register_training_configs,
    variational_hint,
)
from onward.errors import InputError, shown, suggest
from onward.location import Url, as_location
from onward.runfolder.folder import RunFolder
from onward.storage.copies import local_copy
from onward.text import read_text
from onward.yaml_jobs.numbered_keys import change_numbered, numbered_mapping
from onward.yaml_jobs.overrides import for_hydra, whole_if_possible
from onward.yaml_jobs.yamlfile import MAX_YAML_BYTES, read_yaml

__all__ = ["MAX_YAML_BYTES", "as_text", "compose", "made_by_a_script"]

_PARTS = ("model", "optimizer", "scheduler", "loss", "data", "validation", "ema_decay")
"""The sections of a job that has no `build` function."""
_EVERY_JOB: dict[str, Any] = {
    "run_dir": None,
    "init_from": None,
    "fork_from": None,
    "build": None,
    "code_dir": None,
    "compile": False,
    "shard": False,
    "callbacks": None,  # A list here would keep a file from making it a mapping.
    "loggers": None,
}
_GROUPS = {"training": "default_training", "stop_criterion": "default_stop_criterion"}
_ERRORS = (HydraException, errors.OmegaConfBaseException, yaml.YAMLError)
_UNKNOWN_KEY = (errors.ConfigAttributeError, errors.ConfigKeyError)


def compose(recipe: str, overrides: Sequence[str] = ()) -> DictConfig:
    """The config of a bundled recipe, a YAML file, or a run folder or its `config.yaml`."""
    if isinstance(as_location(recipe), Url):
        with local_copy(recipe) as copy:
            return _compose_file(recipe, _locate(str(copy)), overrides)
    return _compose_file(recipe, _locate(recipe), overrides)


def _compose_file(recipe: str, path: Path, overrides: Sequence[str]) -> DictConfig:
    job = read_yaml(path)
    job.pop("optimizer_settings", None)  # A run's config describes those, and doesn't set them.
    base = {**_EVERY_JOB, "run_dir": as_text(f"runs/{path.stem}")}
    if recipe not in recipes.bundled():
        base["code_dir"] = as_text(str(path.parent))
    if path.name == "config.yaml" and RunFolder(path.parent).exists():
        _adopt_run(job, path)
    try:
        whole = _prepare(path, job, ())
        if not whole.get("build"):
            base |= dict.fromkeys(_PARTS)
        groups = {group: name for group, name in _GROUPS.items() if group not in whole["defaults"]}
        if "training" in groups and "test_function" in whole.get("training", {}):
            groups["training"] = "variational_training"
        job["defaults"][:0] = [_stored("onward_base", base), *({g: groups[g]} for g in groups)]
        numbered = [(numbered_mapping(override, whole), override) for override in overrides]
        others = [override for key, override in numbered if key is None]
        changes = [part for override in others for part in for_hydra(override, whole, _GROUPS)]
        register_training_configs()
        # The compose API, unlike @hydra.main, makes no output folder for each rank.
        with hydra.initialize_config_dir(str(path.parent), version_base="1.3"):
            config = _compose(_stored("onward_job", job), changes, path.parent)
        for key, override in numbered:
            if key is not None:
                change_numbered(config, key, override)
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        _check_sections(config, [*base, *_GROUPS], [str(whole), *overrides])
        _check_common_keys(config)
        as_training_conf(config.training)
        as_stop_conf(config.stop_criterion)
    except _ERRORS as error:
        raise InputError(f"{path.name}: {_explain(error)}") from None
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply.") from None
    return config


def as_text(value: Any) -> Any:
    """`value` with each `${` escaped, so that reading it as a config gives it back."""
    if isinstance(value, Mapping):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(as_text, value)]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def made_by_a_script(run_dir: Path, remedy: str) -> InputError:
    return InputError(
        f"A Python script made the run in {run_dir}, so its config doesn't say how to build the "
        f"model. {remedy}"
    )


def _locate(recipe: str) -> Path:
    bundled = recipes.bundled()
    path = bundled.get(recipe, Path(recipe).expanduser()).absolute()
    if path.suffix == ".py":
        raise InputError(f"{recipe} is no YAML job. A script runs by itself: python {recipe}")
    if path.is_dir() and RunFolder(path).exists():
        return RunFolder(path).config
    if not path.exists() and not path.suffix:
        raise InputError(
            f"There is no recipe {recipe!r}, nor such a file. {suggest(recipe, bundled)}"
        )
    return path


def _adopt_run(job: dict[str, Any], path: Path) -> None:
    """A saved config stands for its own run, wherever that is now and wherever we are."""
    if "code_dir" not in job:
        raise made_by_a_script(path.parent, "Run that script again to resume it.")
    job["run_dir"] = as_text(shown(path.parent))
    if isinstance(training := job.get("training"), dict):
        for key in [key for key in training if re.fullmatch(r"rec_(?!results).*_freq", str(key))]:
            if training[key] == training.get("rec_results_freq"):
                del training[key]  # So that it follows an override of rec_results_freq again.


def _prepare(path: Path, job: dict[str, Any], including: tuple[Path, ...]) -> dict[str, Any]:
    """Make `job` ready for Hydra, along with the files beside it that its `defaults` name.

    Returns them all laid over each other, to tell what kind of job it is before Hydra is asked.
    Its `defaults` are the config groups that any of them chooses.
    """
    if path in including:
        raise InputError(f"{path} includes itself through `defaults:`.")
    own = job.pop("defaults", None) or []
    if not isinstance(own, list) or not all(isinstance(entry, str | dict) for entry in own):
        raise InputError(f"{path}: `defaults:` must be a list such as [base], not {own!r}.")
    for group in _GROUPS:
        if isinstance(section := job.pop(group, None), dict):
            job[group] = whole_if_possible(section)
        elif section is not None:
            raise InputError(f"{path}: `{group}:` must hold keys and values, not {section!r}.")
    chosen = {group: None for entry in own if isinstance(entry, dict) for group in entry}
    whole: dict[str, Any] = {"defaults": chosen}
    for index, entry in enumerate(own):
        file = path.parent / f"{str(entry).removesuffix('.yaml')}.yaml"
        beside = file.parent == path.parent and file.is_file()
        # Only Hydra's own reader heeds a `# @package` comment.
        if beside and "@package" not in read_text(file, max_bytes=MAX_YAML_BYTES):
            included = read_yaml(file)
            whole = _overlaid(whole, _prepare(file, included, (*including, path)))
            own[index] = _stored(f"onward_included_{file.stem}", included)
    whole = dict(_overlaid(whole, job))
    job["defaults"] = own if "_self_" in own else [*own, "_self_"]
    return whole


def _overlaid(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _overlaid(below.get(key), value) for key, value in above.items()}


def _stored(name: str, config: dict[str, Any]) -> str:
    ConfigStore.instance().store(name, config)
    return name


def _compose(name: str, overrides: list[str], folder: Path) -> DictConfig:
    try:
        return hydra.compose(name, overrides)
    except HydraException as error:
        if not isinstance(error.__cause__, _UNKNOWN_KEY):
            raise
        # OmegaConf names the key only as far as its first unknown part.
        start, known = str(error.__cause__.full_key), _keys(hydra.compose(name))
        typed = (override.partition("=")[0] for override in overrides)
        key = next((key for key in typed if key.startswith(f"{start}.")), start)
        own_key = key.partition(".")[0] not in _GROUPS
        hint = f" To add a key of your own, write +{key}=..." if own_key else ""
        hint = variational_hint(key) or suggest(key, known) + hint
        raise InputError(f"The config has no key {key!r}. {hint}") from None
    except ValueError as error:
        keys = (override.partition("=")[0].lstrip("+~") for override in overrides)
        groups = [key for key in keys if (folder / key).is_dir()]
        if not (groups and str(error).startswith("Config group override")):
            raise
        raise InputError(
            f"There is a folder {groups[0]} beside the YAML file, so Hydra takes {groups[0]}=... "
            f"for a choice among its files. To change the section, write {groups[0]}.KEY=VALUE."
        ) from None


def _keys(config: Any, prefix: str = "") -> list[str]:
    keys = []
    for key, value in config.items_ex(resolve=False):
        keys.append(f"{prefix}{key}")
        keys += _keys(value, f"{prefix}{key}.") if isinstance(value, DictConfig) else []
    return keys


def _check_sections(config: DictConfig, known: list[str], texts: list[str]) -> None:
    for key in map(str, config):
        # A section of the user's own is fine if something refers to it. A build function may read
        # any section, so with one, only what looks like a misspelling is refused.
        used = key in known or any("${" + key in text for text in texts)
        if not used and (
            config.build is None or difflib.get_close_matches(key, known, cutoff=0.85)
        ):
            raise InputError(f"The config has an unknown section {key!r}. {suggest(key, known)}")
    for key in ("model", "optimizer", "loss", "data") if config.build is None else ():
        if config.get(key) is None:
            raise InputError(f"The job has no `{key}:`. Name one with `_target_: module.name`.")


def _check_common_keys(config: DictConfig) -> None:
    for key in _EVERY_JOB:
        if key not in config:
            raise InputError(f"{key} can't be removed from a job. Give it another value instead.")
    if not isinstance(config.shard, bool):
        raise InputError(f"shard must be true or false, not {config.shard!r}.")
    if not isinstance(config.compile, bool) and config.compile != "loss":
        raise InputError(f"compile must be true or false, or loss, not {config.compile!r}.")
    for key in ("run_dir", "init_from", "fork_from", "code_dir"):
        if type(config[key]) is int:
            config[key] = str(config[key])
        if not isinstance(config[key], str | None) or config[key] == "":
            raise InputError(f"{key} must be a path or null, not {config[key]!r}.")


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException):
        name = error.missing_cfg_file or ""
        hint = f" {suggest(Path(name).name, error.options)}" if error.options else ""
        return f"there is no config {name!r}.{hint}"
    if isinstance(error, OverrideParseException):
        return f"Could not read the override {error.override!r}: {error}"
    if not isinstance(error, errors.OmegaConfBaseException):
        cause = error.__cause__ or error.__context__
        return _explain(cause) if isinstance(cause, _ERRORS) else str(error).strip()
    key, first_line = error.full_key or "", str(error).splitlines()[0]
    if isinstance(error, _UNKNOWN_KEY) and is_dataclass(error.object_type):
        names = [field.name for field in fields(error.object_type) if field.name[0] != "_"]
        is_training = error.object_type is TrainingConf
        hint = variational_hint(f"training.{error.key}") if is_training else ""
        return f"there is no key {key!r}. {hint or suggest(str(error.key), names)}"
    if isinstance(error, errors.MissingMandatoryValue):
        return f"{key} needs a value. Give it one in the file, or add {key}=... to the command."
    return f"{key}: {first_line}" if key else first_line
