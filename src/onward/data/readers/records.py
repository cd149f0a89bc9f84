"""Rows that arrive as Python objects: from Parquet, from `datasets`, or from the caller."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onward.data.rows import BadRow, Row, check_limits


def checked_rows(origin: object, records: Iterable[Any]) -> Iterator[Row]:
    number = 1
    try:
        for record in records:
            if not isinstance(record, Mapping):
                raise BadRow("the row is not a mapping", 'Give each row named fields, as in {"text": "..."}.')
            fields = {str(key): item.tolist() if hasattr(item, "tolist") else item for key, item in record.items()}
            check_limits(fields)
            yield Row(f"row {number}", fields)
            number += 1
    except BadRow as problem:
        raise problem.at(origin, f"row {number}") from None
