"""From a recipe's name or a YAML file, and overrides, to a checked config."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward import recipes
from onward.conf import as_stop_conf, as_training_conf, register_training_configs
from onward.errors import InputError, suggest
from onward.text import read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_NODES = 20_000

PARTS = ("model", "optimizer", "scheduler", "loss", "data", "validation", "ema_decay")
"""The sections of a job that has no `build` function."""
_EVERY_JOB: dict[str, Any] = {
    "run_dir": None,
    "init_from": None,
    "build": None,
    "code_dir": None,
    "compile": False,
    "shard": False,
    "callbacks": [],
    "loggers": [],
}
_GROUPS = {"training": "default_training", "stop_criterion": "default_stop_criterion"}


def compose(recipe: str, overrides: Sequence[str] = ()) -> DictConfig:
    """The config of a bundled recipe or a YAML file, a run folder's `config.yaml` included."""
    bundled = recipes.bundled()
    path = bundled.get(recipe, Path(recipe).expanduser()).absolute()
    if not path.exists() and not path.suffix:
        raise InputError(
            f"There is no recipe {recipe!r}, nor such a file. {suggest(recipe, bundled)}"
        )
    job = _read_yaml(path)
    base = {**_EVERY_JOB, "run_dir": f"runs/{path.stem}"}
    if recipe not in bundled:
        base["code_dir"] = str(path.parent)
    if not job.get("build"):
        base |= dict.fromkeys(PARTS)
    try:
        config = _compose(path, base, job, overrides)
        if config.build is None:
            _check_sections(config, [*base, *_GROUPS], [str(job), *overrides])
        OmegaConf.to_container(config, resolve=True)
        as_training_conf(config.training)
        as_stop_conf(config.stop_criterion)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"{path.name}: {_explain(error)}") from None
    return config


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, max_bytes=MAX_YAML_BYTES)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must hold sections such as `model:` and `training:`.")
        _check_size(root, path)
        # OmegaConf's reader, unlike PyYAML's, takes 1e-3 for a number.
        job: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    return dict(job)


def _check_size(root: yaml.Node, path: Path) -> None:
    """Aliases can make a few lines stand for billions of values."""
    pending = [root]
    for _ in range(MAX_YAML_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
    raise InputError(f"{path} has more than {MAX_YAML_NODES:,} values, which is the limit.")


def _compose(
    path: Path, base: dict[str, Any], job: dict[str, Any], overrides: Sequence[str]
) -> DictConfig:
    own = job.pop("defaults", None) or []
    chosen = {group for entry in own if isinstance(entry, dict) for group in entry}
    groups = {group: name for group, name in _GROUPS.items() if group not in chosen}
    for group in _GROUPS:
        if job.get(group) is None:
            job.pop(group, None)
        elif not isinstance(job[group], dict):
            raise InputError(f"{path}: `{group}:` must hold keys and values, not {job[group]!r}.")
    if "training" in groups and "test_function" in job.get("training", {}):
        groups["training"] = "variational_training"
    defaults = ["onward_base", *({group: name} for group, name in groups.items()), *own]
    defaults += [] if "_self_" in own else ["_self_"]

    register_training_configs()
    ConfigStore.instance().store("onward_base", base)
    ConfigStore.instance().store("onward_job", {"defaults": defaults, **job})
    # The compose API, unlike @hydra.main, makes no output folder for each rank.
    with hydra.initialize_config_dir(str(path.parent), version_base="1.3"):
        try:
            return hydra.compose("onward_job", [*map(_quoted, overrides)])
        except HydraException as error:
            if unknown := re.search(r"Could not override '([^']+)'\.\nTo append", str(error)):
                key, known = unknown[1], _keys(hydra.compose("onward_job"))
                raise InputError(
                    f"The config has no key {key!r}. {suggest(key, known)} "
                    f"To add a key of your own, write +{key}=..."
                ) from None
            raise


def _quoted(override: str) -> str:
    """Hydra's grammar takes the brackets, commas and accents of a path for syntax."""
    key, equals, value = override.partition("=")
    if not equals and not override.startswith("~"):
        raise InputError(f"An override is written key=value, not {override!r}.")
    if value[:1] in "[{'\"" or "${" in value or re.fullmatch(r"[\w.+/:-]+", value, re.ASCII):
        return override
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), value)
    return f"{key}='{escaped}'"


def _keys(config: Any, prefix: str = "") -> list[str]:
    keys = []
    for key, value in config.items_ex(resolve=False):
        keys.append(f"{prefix}{key}")
        keys += _keys(value, f"{prefix}{key}.") if isinstance(value, DictConfig) else []
    return keys


def _check_sections(config: DictConfig, known: list[str], texts: list[str]) -> None:
    for key in map(str, config):
        # A section of the user's own is fine if something refers to it.
        if key not in known and not any("${" + key in text for text in texts):
            raise InputError(f"The config has an unknown section {key!r}. {suggest(key, known)}")
    for key in ("model", "optimizer", "loss", "data"):
        if config[key] is None:
            raise InputError(f"The job has no `{key}:`. Name one with `_target_: module.name`.")


def _explain(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return str(error).split("\nConfig search path")[0].strip()
    key, first_line = cause.full_key or "", str(cause).splitlines()[0]
    if re.match(r"Key '.*' not in '", first_line):
        known = getattr(cause.object_type, "__dataclass_fields__", {})
        names = [name for name in known if not name.startswith("_")]
        return f"there is no key {key!r}. {suggest(str(cause.key), names)}"
    return f"{key}: {first_line}" if key else first_line
