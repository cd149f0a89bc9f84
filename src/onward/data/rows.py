"""Rows as the readers give them, their limits, and the two ways in which one can fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onward.data.counts import RowIssue, record
from onward.errors import InputError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64


class Row(NamedTuple):
    position: str  # such as "line 7"; empty where the row is the whole file
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class LongText:
    """A field's text in blocks, for a file that need not fit in memory."""

    blocks: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Reading:
    """What a reader needs to find a table's header, and where it counts what it skips."""

    named_fields: tuple[str, ...] = ()
    usual_fields: frozenset[str] = frozenset()
    origin: int = 0  # the file's number within its entry
    remarks: dict[str, RowIssue] = field(default_factory=dict)

    def remark(self, what: str, position: str) -> None:
        record(self.remarks, what, self.origin, position)

    def known(self, names: Iterable[str]) -> set[str]:
        """Those of the names that a dataset format or the settings know as fields."""
        named = {folded(name) for name in self.named_fields if not name.isdigit()}
        return {name for name in map(folded, names) if name in self.usual_fields or name in named}


class BadRow(Exception):
    """A row that is broken. Whoever knows its place turns this into an InputError."""

    def __init__(self, cause: str, remedy: str = "Mend the row, or remove it.") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy

    def at(self, origin: object, position: str) -> InputError:
        return InputError(f"{place(origin, position)}: {self.cause}.", self.remedy)


class SkipRow(Exception):
    """A sound row that has nothing to teach. It is counted under its reason."""


def place(origin: object, position: str) -> str:
    return f"{origin}, {position}" if position else str(origin)


def folded(name: object) -> str:
    """A field's name without the letter case and the spaces that spreadsheets add."""
    return str(name).strip().casefold()


def too_large() -> BadRow:
    return BadRow(
        f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters",
        "Split it, or look for a quote that is never closed. A .txt file may be of any size.",
    )


def too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_NESTING} levels", "Flatten it, or remove it.")


def check_limits(value: Any) -> None:
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        if characters > MAX_ROW_CHARACTERS:
            raise too_large()
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()


def checked_rows(origin: object, objects: Iterable[Any]) -> Iterator[Row]:
    """Rows that arrive as Python objects: from Parquet, from `datasets`, or from the caller."""
    number = 1
    try:
        for given in objects:
            if not isinstance(given, Mapping):
                raise BadRow("the row is not a mapping", 'Give each row named fields, as in {"text": "..."}.')
            fields = {str(key): item.tolist() if hasattr(item, "tolist") else item for key, item in given.items()}
            check_limits(fields)
            yield Row(f"row {number}", fields)
            number += 1
    except BadRow as problem:
        raise problem.at(origin, f"row {number}") from None
