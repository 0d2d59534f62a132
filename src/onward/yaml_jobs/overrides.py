"""From `key=value` as people type it to Hydra's override grammar."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onward.errors import InputError

_FORM = re.compile(r"(\+\+|\+|~)?([\w$-][\w$./@-]*)(?:=(.*))?", re.ASCII | re.DOTALL)
_PLAIN = re.compile(r"[\w.+/:-]+", re.ASCII)
_PATH_KEY = re.compile(r"(.*[._])?(path|dir|file|from)")
_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")
_NUMBER = re.compile(r"[+-]?((\d[\d_]*\.?[\d_]*|\.\d+)(e[+-]?\d+)?|inf|nan)|null", re.IGNORECASE)


def for_hydra(
    overrides: Iterable[str], job: Mapping[str, Any], groups: Collection[str]
) -> list[str]:
    """`job` is what the file says, and `groups` are the sections that have a schema."""
    translated = []
    for override in overrides:
        override = _translate(override, job, groups)
        key, _, value = override.partition("=")
        # Hydra would try to merge the list into the mapping.
        replaces = value.startswith("[") and isinstance(_lookup(job, key), Mapping)
        translated += [f"~{key}", f"+{override}"] if replaces else [override]
    return translated


def _translate(override: str, job: Mapping[str, Any], groups: Collection[str]) -> str:
    form = _FORM.fullmatch(override)
    if form is None or (form[3] is None and form[1] != "~"):
        raise InputError(f"An override is written key=value, not {override!r}.")
    sign, key, value = form[1] or "", form[2], form[3]
    if key in groups and (sign == "~" or not re.fullmatch(r"(?!null$)[^\W\d][\w-]*", value)):
        raise InputError(f"Override the keys of {key} one by one, as in {key}.KEY=VALUE.")
    if value is None or value[:1] in ("'", '"') or "${" in value:
        return override
    if _PATH_KEY.fullmatch(key) and not _is_number(_lookup(job, key)):
        # A folder may be called 1e-3 or [old] runs, but this may also be a list of files.
        as_typed = value == "null" or re.fullmatch(r"\[[^][]*]|\{.*}", value)
        return override if as_typed else f"{sign}{key}={_quoted(value)}"
    if key.partition(".")[0] in groups or type(_lookup(job, key)) is int:
        value = str(whole_if_possible(float(value))) if _SCIENTIFIC.fullmatch(value) else value
    if not sign and key.partition(".")[0] not in groups and _is_number(_lookup(job, key)):
        _require_number(key, value)
    # Hydra would take the brackets, commas and accents of a text for syntax.
    as_typed = value[:1] in ("[", "{") or _PLAIN.fullmatch(value)
    return f"{sign}{key}={value if as_typed else _quoted(value)}"


def whole_if_possible(value: Any) -> Any:
    """1e5 is how people write a hundred thousand steps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _require_number(key: str, value: str) -> None:
    if not _NUMBER.fullmatch(value) and value != "epoch" and value[:1] not in ("[", "{"):
        raise InputError(
            f"{key} is a number, such as 1000, 0.001 or 1e-3, and {value!r} is not. "
            f"To make it text all the same, write ++{key}=..."
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _lookup(section: Any, key: str) -> Any:
    for part in key.split("."):
        section = section.get(part) if isinstance(section, Mapping) else None
    return section


def _quoted(text: str) -> str:
    escaped = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + (match[2] and "\\'"), text)
    return f"'{escaped}'"
