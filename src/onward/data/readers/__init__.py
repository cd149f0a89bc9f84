"""File formats. To add one, write its reader and give it its endings here."""

from collections.abc import Callable, Iterator
from pathlib import Path

from onward.data.readers.delimited import read_csv, read_tsv
from onward.data.readers.json_rows import read_json
from onward.data.readers.opening import DECOMPRESSORS
from onward.data.readers.parquet import read_columns
from onward.data.readers.plain import read_plain_text
from onward.data.rows import Reading, Row

READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".parquet": read_columns,
    ".arrow": read_columns,
    ".txt": read_plain_text,
    ".text": read_plain_text,
    ".md": read_plain_text,
}


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def ending_of(path: Path) -> str:
    return uncompressed_name(path).suffix.lower()


def stem_of(path: Path) -> str:
    return uncompressed_name(path).stem


def is_plain_text(path: Path) -> bool:
    return READERS.get(ending_of(path)) is read_plain_text
