"""The keys by which a record or a message says that it isn't plain text to learn.

Each function takes the keys that it deals with out of `fields`.
"""

import json
import math
import re
from typing import Any

from onward.errors import InputError
from onward.recipes.finetune.records import decoded

_SWITCHES = re.compile(r"(sample_)?weight|loss(_scale|_weight|_mask)?|train(ing)?")
_VERDICTS = ("label", "kto_tag")
_UNSUPPORTED = {
    r"((ref|teacher)_)?(image|audio|video)s?(_(url|path)s?)?|objects": "only text can be learned",
    r"tools|functions|tool_calls|function_call": "tool calls are not supported",
    r"chosen|rejected(_\w+)?|(positive|negative)_messages": "preferences can't be learned",
    r"mask|masked|train(ing)?_detail": 'an answer is left out only by "loss": false',
    r"documents|chat_template_kwargs": "the template gets only the messages, and model.thinking",
}
_ANY_UNSUPPORTED = re.compile("|".join(_UNSUPPORTED))
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")


class RefusedKeys(InputError):
    """The record would do without these keys."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def refuse_unsupported(fields: dict[str, Any]) -> None:
    found = [*filter(_ANY_UNSUPPORTED.fullmatch, fields)]
    if keys := [key for key in found if _says_something(key, fields.pop(key))]:
        reason = next(why for kind, why in _UNSUPPORTED.items() if re.fullmatch(kind, keys[0]))
        raise RefusedKeys(f'it has "{keys[0]}", but {reason}.', *keys)


def take_switches(fields: dict[str, Any]) -> dict[str, bool]:
    """The keys that turn the loss on or off, with their values."""
    switches = {}
    for key in [*filter(_SWITCHES.fullmatch, fields)]:
        value = fields.pop(key)
        if _as_number(value) not in (0, 1):
            raise RefusedKeys(f'"{key}" must be 0 or 1, not {_shown(value)}.', key)
        switches[key] = not is_off(value)
    return switches


def take_verdicts(fields: dict[str, Any]) -> list[bool]:
    """KTO's files say whether an answer is a good one. A label that is a word is a mere note, but
    a number may be a verdict, a score or a class."""
    verdicts = []
    for key in filter(fields.__contains__, _VERDICTS):
        if (word := as_word(fields[key])) in ("true", "false"):
            verdicts.append(word == "true")
            del fields[key]
        elif _NUMBER.fullmatch(word) or not isinstance(fields[key], str):
            raise RefusedKeys(f'"{key}" must be true or false, not {_shown(fields[key])}.', key)
    return verdicts


def is_given(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return bool(value) and not (isinstance(value, float) and math.isnan(value))


def is_off(value: Any) -> bool:
    return _as_number(value) == 0


def as_word(value: Any) -> str:
    return str(value).strip().lower()


def _as_number(value: Any) -> float | None:
    word = as_word(value)
    return float(word) if _NUMBER.fullmatch(word) else {"false": 0, "true": 1}.get(word)


def _says_something(key: str, value: Any) -> bool:
    """An empty list or a mask that is off changes nothing."""
    if key.startswith("mask"):
        return is_given(value) and not is_off(value)
    return value is False or is_given(decoded(value))


def _shown(value: Any) -> str:
    return (json.dumps(value) if isinstance(value, float) else str(value))[:40]
