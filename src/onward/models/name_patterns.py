"""Patterns that pick out parameters by their names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern stands for whole parts of a dotted name, so `layers.1` does not take in `layers.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)
