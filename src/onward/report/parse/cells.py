"""Numbers, durations and dates, as logs and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import compress

from onward.report.parse.names import COUNT_FIELDS, TIME_FIELDS

DURATION = r"(?:(\d+) days?, )?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)"
SPELLED_DURATION = r"(?:\d+ ?(?:d|h|m|min) ?){1,3}\d+(?:\.\d+)? ?(?:m|min|s)\b"  # such as 1h 5m 20s

_SPELLED_DURATION = re.compile(SPELLED_DURATION + r"|\d+(?:\.\d+)? ?(?:d|h|m|min|s|ms)")
_DURATION_PART = re.compile(r"([\d.]+) ?([a-z]+)")
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1, "ms": 1e-3}
_DURATION = re.compile(DURATION)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_WRAPPED = re.compile(r"(?:tensor|array|np\.float\d+)\(([^,()]+).*\)|\[([^,\[\]]+)(?:,.*)?\]")
_SPACING = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(" '"))
_BLANKS = frozenset({"", "-", "--", "na", "n/a", "#n/a", "none", "null", "no log"})
_EPOCH = datetime(1970, 1, 1)


def number(cell: object, field: str = "") -> float | None:
    """None for an empty cell. Raises ValueError for one that holds something else."""
    if isinstance(cell, list):  # a learning rate for each parameter group
        cell = cell[0] if cell else None
    if cell is None:
        return None
    text = str(cell).strip()
    if field in TIME_FIELDS and is_time_with_unit(text):
        return _seconds(text)
    if text.lower() in _BLANKS:
        return None
    try:
        return float(text)
    except ValueError:
        return _formatted(text, field)


def is_time_with_unit(text: str) -> bool:
    return ":" in text or bool(_SPELLED_DURATION.fullmatch(text))


def is_number(cell: str) -> bool:
    try:
        return number(cell) is not None
    except ValueError:
        return False


def without_thousands_points(cells: Sequence[object]) -> Sequence[object]:
    """For a column of whole numbers, in which 1.091 can only be 1091."""
    grouped = [isinstance(cell, str) and bool(_GROUPED_BY_POINTS.fullmatch(cell)) for cell in cells]
    if all(str(cell).partition(".")[2] == "000" for cell in compress(cells, grouped)):
        return cells  # such as 10.000, written with three decimals
    return [str(cell).replace(".", "") if points else cell for cell, points in zip(cells, grouped, strict=True)]


def _formatted(text: str, field: str) -> float:
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] or wrapped[2]
    text = unicodedata.normalize("NFKC", text).translate(_SPACING)
    if text.endswith("%"):
        return _formatted(text[:-1], field) / 100
    # Only the field tells 1,234 tokens from a loss of 1,234.
    if _GROUPED.fullmatch(text) and (field in COUNT_FIELDS or "." in text or text.count(",") > 1):
        return float(text.replace(",", ""))
    if _GROUPED_BY_POINTS.fullmatch(text) and ("," in text or text.count(".") > 1):
        text = text.replace(".", "")
    return float(text.replace(",", "."))


def _seconds(text: str) -> float:
    if ":" not in text:
        return sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(text))
    if text[2:3] == "-":  # a year of two digits
        text = f"20{text}"
    if text[4:5] == "-":
        moment = datetime.fromisoformat(text)
        return (moment - (_EPOCH.replace(tzinfo=UTC) if moment.tzinfo else _EPOCH)).total_seconds()
    if not (duration := _DURATION.fullmatch(text)):
        raise ValueError(text)
    days, hours, minutes, seconds = duration.groups("0")
    return ((float(days) * 24 + float(hours)) * 60 + float(minutes)) * 60 + float(seconds)
