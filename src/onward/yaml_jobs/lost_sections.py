"""Explaining why a bundled recipe failed, when its config has lost a section: `optimizer=1`.

That isn't refused beforehand, since only a recipe's code knows which sections may be null. A user's
own `build` keeps its traceback, which leads to the line that reads the section.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from onward import recipes
from onward.errors import InputError, OnwardError
from onward.yaml_jobs.yamlfile import read_yaml

_REMOVED = object()


@contextmanager
def explaining_lost_sections(config: DictConfig) -> Iterator[None]:
    try:
        yield
    except OnwardError:
        raise
    except (TypeError, AttributeError, OmegaConfBaseException) as error:
        for key, value, section in _lost(_bundled_defaults(config.build), config):
            # Python's message names the wrong type, and OmegaConf's the missing key. An error that
            # does neither has another cause.
            if (key if value is _REMOVED else type(value).__name__) in str(error):
                given = "removed" if value is _REMOVED else "null" if value is None else repr(value)
                raise InputError(
                    f"{key} is a section of keys and values, so it can't be {given}. "
                    f"Override its keys one by one, as in {key}.{next(iter(section))}=..."
                ) from None
        raise


def _bundled_defaults(build: Any) -> dict[str, Any]:
    for name, path in recipes.bundled().items():
        if build == f"{recipes.__name__}.{name}.build":
            return read_yaml(path)
    return {}


def _lost(
    defaults: Mapping[str, Any], config: Any, prefix: str = ""
) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The key, the present value and the defaults of each section that is no longer one."""
    for name, section in defaults.items():
        if isinstance(section, dict) and section:
            value = config.get(name, _REMOVED)
            if isinstance(value, DictConfig):
                yield from _lost(section, value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value, section
