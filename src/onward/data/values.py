"""A field's value as text, token ids or a class, or the reason why it cannot be read as one."""

import json
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.data.rows import BadRow, check_limits, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_REPR = re.compile(r"[\[{\s]+'")  # as pandas writes a list into a table's cell
_JSON_START = re.compile(r"\s*[\[{]")
_FLAGS = {"true": 1.0, "false": 0.0}


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for an empty cell


def is_empty(value: Any) -> bool:
    """Null in JSON and Parquet, NaN in pandas, and an empty cell in CSV all stand for a field that is not there."""
    return not value if isinstance(value, str) else is_missing(value)


def has_content(value: Any) -> bool:
    """False also for white space, and for lists and objects that hold nothing but empty values."""
    value = json_in_cell(value)
    if isinstance(value, Mapping):
        return any(map(has_content, value.values()))
    if isinstance(value, list | tuple):
        return any(map(has_content, value))
    if isinstance(value, str):
        return value.strip() not in ("", "null", "NaN")  # as json.dumps writes a missing value into a cell
    return not is_missing(value) and value != b""


def as_number(value: Any) -> float | None:
    """The value of a number, true or false, or a table's text for one of them. None for anything else."""
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise BadRow(f"{what} holds half a character, the lone surrogate {half[0]!a}")
        return value
    if is_missing(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BadRow(f"{what} should be text, but is {reprlib.repr(value)}")


def unpacked(value: Any, what: str) -> Any:
    """Tables, and some datasets, hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        cause = f"{what} should be JSON, but is {reprlib.repr(value)}"
        if _PYTHON_REPR.match(value):
            raise BadRow(f"{cause}: Python's form, with single quotes", "Write the field with json.dumps.") from None
        raise BadRow(cause) from None
    check_limits(value)
    return value


def json_in_cell(value: Any) -> Any:
    """The list or object that a text spells, and any other value as it is. For fields that may also be plain text."""
    if isinstance(value, str) and _JSON_START.match(value):
        try:
            return unpacked(value, "the text")
        except BadRow:
            return value
    return value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def transposed(value: Any) -> Any:
    """`datasets` stores a Sequence of objects as one object of lists. Any other value stays as it is."""
    if not isinstance(value, Mapping) or not all(isinstance(column, list) for column in value.values()):
        return value
    if len({len(column) for column in value.values()}) != 1:
        return value
    rows = zip(*value.values(), strict=True)
    return [{key: item for key, item in zip(value, row, strict=True) if item is not None} for row in rows]


def as_list(value: Any, what: str) -> list[Any]:
    items = None if is_empty(value) else transposed(unpacked(value, what))
    if is_missing(items):
        return []
    if not isinstance(items, list | tuple):
        raise BadRow(f"{what} should be a list, but is {reprlib.repr(value)}")
    return list(items)


def as_ids(value: Any, what: str) -> NDArray[np.int64]:
    items = as_list(value, what)
    if not set(map(type, items)) <= {int}:
        for item in items:
            if isinstance(item, bool) or not isinstance(item, int | np.integer):
                raise BadRow(f"{what} should be whole numbers, but holds {reprlib.repr(item)}")
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        raise BadRow(f"{what} holds a number far outside any vocabulary") from None
