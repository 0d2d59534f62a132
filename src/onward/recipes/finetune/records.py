"""The records of a JSON Lines, JSON or Parquet file, as people and their tools write them."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onward.errors import InputError, needs_extra
from onward.text import read_text

MAX_FILE_BYTES = 2**30
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Joined files have byte-order marks inside.


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place in the file. Keys are in lower case, and numbers are text."""
    return _parquet_rows(path) if path.suffix.lower() in (".parquet", ".pq") else _json_values(path)


def decoded(value: Any) -> Any:
    """What `value` spells, if it is JSON in a string, as a table's cell may hold it."""
    if not isinstance(value, str):
        return value
    try:
        return _DECODER.decode(value)
    except (json.JSONDecodeError, RecursionError):
        return value


def _fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Without the nulls that an exported table has for absent keys."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if value is None:
            continue
        if name in fields and fields[name] != value:
            raise InputError(f"the key {name!r} appears twice, with different values.")
        fields[name] = value
    return fields


# An answer that is a number stays as it was written: 1.10, not 1.1.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_fields)


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """A value may span lines, and an array of them is opened."""
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    line, counted, end = 1, 0, 0
    while (start := _BETWEEN_RECORDS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        origin = f"{path}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise InputError(f"{origin}: this is not valid JSON: {cause} at {place}.") from None
        except RecursionError:
            raise InputError(f"{origin}: this JSON is nested too deeply.") from None
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        if isinstance(value, list):
            yield from ((f"{origin}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield origin, value


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with needs_extra("recipes"):
        from pyarrow import ArrowException, parquet

    count = unpacked = 0
    try:
        with path.open("rb") as file:  # pyarrow would take a name with a colon for an address.
            table = parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
            stated = sum(group.total_byte_size for group in groups)
            _check_size(stated)
            for batch in table.iter_batches(batch_size=64):
                unpacked += batch.nbytes  # The stated size counts a repeated value only once.
                _check_size(unpacked)
                for row in batch.to_pylist():
                    count += 1
                    yield f"{path}, row {count}", _as_from_json(row)
    except (OSError, ValueError, ArrowException, InputError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")
        raise InputError(f"Could not read {path} as Parquet: {cause}.") from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"unpacked, it has more than {MAX_FILE_BYTES:,} bytes, the limit")


def _as_from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return _fields((key, _as_from_json(item)) for key, item in value.items())
    if isinstance(value, list):
        return [*map(_as_from_json, value)]
    return str(value) if type(value) in (int, float) and math.isfinite(value) else value
