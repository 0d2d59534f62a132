"""From `key=value` as people type it to Hydra's override grammar."""

import re
from collections.abc import Collection
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from onward.errors import InputError

_HEAD = re.compile(r"(\+\+|\+|~)?[\w$-][\w$./@-]*", re.ASCII)
_PATH_KEY = re.compile(r"(.*[._])?(path|dir|file|from)")
_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")
_NUMBER = re.compile(r"(?i:[+-]?((\d[\d_]*\.?[\d_]*|\.\d+)(e[+-]?\d+)?|inf|nan)|null)|epoch")


def for_hydra(override: str, job: dict[str, Any], groups: Collection[str]) -> list[str]:
    """`job` is what the file says, and `groups` are the sections that have a schema."""
    head, equals, value = override.partition("=")
    key, removes = head.lstrip("+~"), head.startswith("~")
    if not _HEAD.fullmatch(head) or not (equals or removes):
        raise InputError(f"An override is written key=value, not {override!r}.")
    if key in groups and (removes or not re.fullmatch(r"(?!null$)[^\W\d][\w-]*", value)):
        raise InputError(f"Override the keys of {key} one by one, as in {key}.KEY=VALUE.")
    old: Any = job
    for part in key.split("."):
        old = old.get(part) if isinstance(old, dict) else None
    if equals and not value.startswith(("'", '"')) and "${" not in value:
        value = _spelled(head, value, old, has_schema=key.partition(".")[0] in groups)
    if head == key and isinstance(old, dict) and value.startswith("["):
        return [f"~{key}", f"+{key}={value}"]  # Hydra would try to merge the list into the mapping.
    return [head + equals + value]


def whole_if_possible(value: Any) -> Any:
    """1e5 is how people write a hundred thousand steps. A schema can turn it back into a float."""
    if isinstance(value, dict):
        return {key: whole_if_possible(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _spelled(head: str, value: str, old: Any, *, has_schema: bool) -> str:
    """The value in Hydra's grammar, which would take a text's brackets and commas for syntax."""
    key, was_number = head.lstrip("+~"), type(old) in (int, float)
    text = QuotedString(value, Quote.single).with_quotes()
    if _PATH_KEY.fullmatch(key) and not was_number:
        # A folder may be called 1e-3 or [old] runs, but this may also be a list of files.
        return value if re.fullmatch(r"null|\[[^][]*]|\{.*}", value) else text
    if value.startswith(("[", "{")):
        return value
    if (has_schema or type(old) is int) and _SCIENTIFIC.fullmatch(value):
        return str(whole_if_possible(float(value)))
    if was_number and head == key and not has_schema and not _NUMBER.fullmatch(value):
        raise InputError(
            f"{key} is a number, such as 1000, 0.001 or 1e-3, and {value!r} is not. "
            f"To make it text all the same, write ++{key}=..."
        )
    return value if re.fullmatch(r"[\w.+/:-]+", value, re.ASCII) else text
