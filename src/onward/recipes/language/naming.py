"""Saying which part of the user's data an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from onward.errors import InputError


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
