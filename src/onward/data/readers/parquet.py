"""Parquet and Arrow files, a few rows at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from onward.data.readers import arrow
from onward.data.readers.opening import DECOMPRESSORS, unreadable
from onward.data.rows import Reading, Row, checked_rows
from onward.errors import InputError

BATCH_ROWS = 256


def read_columns(path: Path, reading: Reading) -> Iterator[Row]:
    with _opened(path) as (schema, batches):
        yield from checked_rows(path, arrow.plain_rows(batches, arrow.stored_features(schema), reading))


def stored_class_names(path: Path) -> dict[str, list[str]]:
    with _opened(path) as (schema, _):
        return arrow.class_names(schema, arrow.stored_features(schema))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The file's schema, and its batches of rows."""
    if path.suffix.lower() in DECOMPRESSORS:
        raise InputError(f"{path} is a table inside a compressed file.", "Unpack it: its format compresses itself.")
    try:
        if path.suffix.lower() == ".parquet":
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file.schema_arrow, file.iter_batches(BATCH_ROWS, use_threads=False)
        else:
            with pyarrow.memory_map(str(path)) as source:
                yield _arrow_batches(source)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _arrow_batches(source: Any) -> tuple[Any, Iterator[Any]]:
    """`datasets` writes Arrow's stream format, and other programs its file format, under the same ending."""
    if source.read_at(6, 0) == b"ARROW1":
        reader = pyarrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(source)
    slices = (batch.slice(first, BATCH_ROWS) for batch in batches for first in range(0, len(batch), BATCH_ROWS))
    return reader.schema, slices
