"""From the sections of an older format to those of the present one, as they are read.

The names on the left are in users' files. They are keys, whatever they look like: never edit one.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_FORMAT_1_KEYS = {
    "the seed": "seed",
    "the step size (batch_size × grad_agg_freq)": "step_size",
    "the dataset's length": "dataset_length",
    "the number of examples in an epoch": "epoch_length",
    "the order": "order",
    "the number of ranks": "ranks",
    "the number of threads": "threads",
    "the device": "device",
}
_FORMAT_1_ORDERS = {"not shuffled": "sequential", "a stream's": "stream"}
_FORMAT_1_OPTIMIZER = re.compile(r"(.*) with groups of (\[.*\]) tensors")


def _renamed(facts: dict[str, Any]) -> dict[str, Any]:
    return {_FORMAT_1_KEYS.get(key, key): value for key, value in facts.items()}


def _identity_from_1(saved: dict[str, Any]) -> dict[str, Any]:
    identity = _renamed(saved)
    identity |= {"orders_as_given": True} if identity["order"] == "given" else {}
    return identity | {"order": _FORMAT_1_ORDERS.get(identity["order"], identity["order"])}


def _optimizers_from_1(saved: dict[str, str]) -> dict[str, Any]:
    described = {}
    for name, phrase in saved.items():
        ((kind, sizes),) = _FORMAT_1_OPTIMIZER.findall(phrase)
        described[name] = {"kind": kind, "group_sizes": json.loads(sizes), "names": None}
    return described


def _found_from_1(switches: dict[str, dict[str, bool]]) -> dict[str, Any]:
    return {
        name: {attribute: {"value": value, "in_place": [], "at_start": False}}
        for attribute, values in switches.items()
        for name, value in values.items()
    }


def _run_from_1(saved: dict[str, Any]) -> dict[str, Any]:
    return {
        "progress": saved["progress"] | {"max_steps": None},
        "stepper": saved["stepper"],
        "log": saved["journal"] | {"lines": 0, "former_bests": []},
        "windows": [{"summary": sums, "console": {}} for sums in saved["stepper"].pop("windows")],
        "added_groups": saved["adjustments"].pop("groups"),
        "found": _found_from_1(saved["adjustments"]),
        "setting": _renamed(saved["setting"]),
    }


_FROM_FORMAT: dict[int, dict[str, Callable[[Any], Any]]] = {
    1: {"identity": _identity_from_1, "optimizers": _optimizers_from_1, "run": _run_from_1},
}


def migrate(section: str, saved: Any, written_as: int) -> Any:
    for version, migrations in _FROM_FORMAT.items():
        if version >= written_as and section in migrations:
            saved = migrations[section](saved)
    return saved
