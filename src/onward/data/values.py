"""A field's value as text, token ids or a class, or the reason why it is none."""

import json
import math
import re
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.data.rows import BadRow, check_limits, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_REPR = re.compile(r"[\[{\s]+'")  # as pandas writes a list into a table's cell


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for an empty cell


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
    """Tables, and some data sets, hold lists and objects as JSON text."""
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


def as_list(value: Any, what: str) -> list[Any]:
    if is_missing(value) or value == "":
        return []
    items = unpacked(value, what)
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
