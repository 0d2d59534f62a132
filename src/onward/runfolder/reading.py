"""Making sense of a run folder's log and config, for whoever only looks at them."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onward.errors import InputError, StorageError
from onward.runfolder.folder import RunFolder
from onward.text import read_text

MAX_CONFIG_BYTES = 2**22
MAX_CONFIG_VALUES = 50_000


@contextmanager
def reading_run(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except StorageError:  # It names its cause already.
        raise
    except OSError as error:
        raise InputError(
            f"Could not read {error.filename or folder.path}: {error.strerror}."
        ) from None


def figures_of(line: Mapping[str, Any]) -> dict[str, float]:
    """The values in a line of the log, with NaN for its nulls."""
    return {
        key: math.nan if value is None else value
        for key, value in line.items()
        if key != "step"
        and (
            type(value) is float
            or value is None
            or (type(value) is int and abs(value) <= sys.float_info.max)
        )
    }


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """The run's `config.yaml`, if it has one, as dotted keys with plain values."""
    import yaml

    if not folder.config.exists():
        return {}
    try:
        config = yaml.safe_load(read_text(folder.config, max_bytes=MAX_CONFIG_BYTES))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{folder.config} is not valid YAML: {error}") from None
    if not isinstance(config, dict | None):
        raise InputError(f"{folder.config} must hold sections such as `training:`.")
    return flatten(config or {}, folder.config)


def flatten(config: Mapping[Any, Any], name: object) -> dict[str, Any]:
    """`config` with dotted keys. A list of plain values stays whole. `name` is for the error."""
    settings = {}
    budget = MAX_CONFIG_VALUES  # Aliases can make a few lines stand for billions of values.
    pending = [(str(key), value) for key, value in config.items()][::-1]
    while pending:
        key, value = pending.pop()
        children = []
        if isinstance(value, dict | list | tuple):
            children = list(value.items() if isinstance(value, dict) else enumerate(value))
        budget -= len(children) + len(key) // 100
        if budget < 0:
            raise InputError(f"{name} has more than {MAX_CONFIG_VALUES:,} values, the limit.")
        nested = any(isinstance(child, dict | list | tuple) for _, child in children)
        if children and (nested or isinstance(value, dict)):
            pending += [(f"{key}.{part}", child) for part, child in reversed(children)]
        else:
            settings[key] = value
    return settings
