"""Writing `config.yaml`, whatever a script puts into its config."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

_BUILT_IN: dict[type, type] = {int: int, float: float, Mapping: dict, Sequence: list, Set: set}


def dump_config(config: Mapping[str, Any]) -> bytes:
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    # Only types that YAML has no form for get this far.
    Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_data(_plain(value)))
    return yaml.dump(dict(config), Dumper=Dumper, sort_keys=False, allow_unicode=True).encode()


def _plain(value: Any) -> Any:
    """The nearest thing that YAML has. The file is a description, so at worst that is a text."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return "".join(value)  # str() may return the subclass again.
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    for kind, make in _BUILT_IN.items():
        if isinstance(value, kind):
            return make(value)
    # NumPy's and torch's numbers and arrays. A long double's tolist() is a long double.
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return listed
    return "".join(str(value))
