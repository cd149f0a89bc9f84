"""Sizes and durations as people write them."""

import re

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?", re.IGNORECASE)
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(d|h|min|m|s)\s*"
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match or float(match[1]) == 0:
        raise ValueError("write a positive size with its unit, such as 3.5GiB, 3500MiB, 3.5GB or 1TiB")
    base = 1024 if match[3] else 1000
    return round(float(match[1]) * float(base ** ("kmgt".index(match[2].lower()) + 1)))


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
