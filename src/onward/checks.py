"""Checks of the values that users give, with errors that name the value."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from onward.errors import InputError

__all__ = ["whole_number"]


def whole_number(
    value: Any, name: str, least: int = 1, most: int | None = None, *, hint: str = ""
) -> int:
    """Return `value` as an int from `least` to `most`, or raise an `InputError` about `name`.

    A float such as 1e5 counts, since that is how people write large numbers. `hint` is added to
    the message, to say what else the value may be, as in " or null".
    """
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number {bounds}{hint}, not {value!r}.")


def by_whole_numbers(given: Mapping[Any, Any], name: str) -> dict[int, Any]:
    """`given`, sorted by its keys, which are whole numbers from 0. JSON's keys are strings."""
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in given]
    found = dict(zip((whole_number(key, name, 0) for key in keys), given.values(), strict=True))
    if len(found) < len(keys):
        raise InputError(f"{name} is given twice in {[*given]}.")
    return dict(sorted(found.items()))
