"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from onward.data.formats.opening import DECOMPRESSORS, unreadable
from onward.data.formats.records import arrow_row, checked_rows
from onward.data.rows import Reading, Row
from onward.errors import InputError

_BATCH_ROWS = 256


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    if path.suffix.lower() in DECOMPRESSORS:
        raise InputError(f"{path} is a Parquet file inside a compressed one.", "Unpack it: Parquet compresses itself.")
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from checked_rows(path, (arrow_row(row) for batch in batches for row in batch.to_pylist()))
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None
