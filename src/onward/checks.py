"""Checks of the values that users give, with errors that name the value."""

from numbers import Integral
from typing import Any

from onward.errors import InputError

__all__ = ["whole_number"]


def whole_number(
    value: Any, name: str, least: int = 1, most: int | None = None, *, hint: str = ""
) -> int:
    """`value` as an int, or else an InputError that calls it `name`. `hint` names what else it may
    be, as in ' or null'. A float such as 1e5 counts, since that is how people write large ones."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number {bounds}{hint}, not {value!r}.")
