"""Rows that arrive as Python objects: from Parquet, from `datasets`, or from the caller."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onward.data.rows import BadRow, Row, check_limits, without_null_members


def checked_rows(origin: object, records: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping):
                raise BadRow("the row is no mapping", 'Give each row named fields, as in {"text": "..."}.')
            fields = {str(key): item.tolist() if hasattr(item, "tolist") else item for key, item in record.items()}
            check_limits(fields)
        except BadRow as problem:
            raise problem.at(origin, f"row {number}") from None
        yield Row(f"row {number}", fields)


def arrow_row(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: without_null_members(item) for key, item in record.items()}
