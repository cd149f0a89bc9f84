"""Sizes and durations as people write them."""

import re

from pydantic import ByteSize, TypeAdapter

# ByteSize alone reads "3,5GiB" as 3 bytes, and does not know "4G" or "4Gi".
_SIZE = re.compile(r"(\d*\.?\d+\s*[kmgt]i?)b?", re.IGNORECASE)
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(d|h|min|m|s)\s*"
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match and (size := TypeAdapter(ByteSize).validate_python(f"{match[1]}B")):
        return int(size)
    raise ValueError("write a positive size with its unit, such as 3.5GiB, 3500MiB, 3.5GB or 1TiB")


def format_size(count: int) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    return f"{-(-count * 100 // 2**30) / 100:.2f}GiB" if count >= 2**30 else f"{-(-count // 2**20)}MiB"


def parse_duration(text: str) -> float:
    text = text.strip().lower()
    seconds = 0.0
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
    if seconds <= 0:
        raise ValueError("write a positive duration with its units, such as 3h50m, 45m, 90s or 2d")
    return seconds
