"""Results as JSON Lines."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from onward import atomic_io, console
from onward.errors import InputError, OnwardError


def json_line(row: Mapping[str, Any]) -> str:
    """With escapes wherever the text could drive a terminal, or be taken for the end of a line."""
    line = json.dumps(row, ensure_ascii=False, default=str)
    is_plain = console.printable(line) == line and len(line.splitlines()) == 1
    return f"{line if is_plain else json.dumps(row, default=str)}\n"


@contextlib.contextmanager
def writing_output(path: Path, read: Iterable[Path]) -> Iterator[TextIO]:
    """The file is replaced only once the block has ended well. Enter it before the work, since it may be refused."""
    target = path.expanduser().resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"output: {path} is not a regular file.", "Give a file's name, or leave it out for stdout.")
    if target.exists() and any(one.exists() and one.samefile(target) for one in read):
        raise InputError(f"output: {path} is the data itself, which would be lost.", "Give another name.")
    partial = target.with_name(f".{target.name}{atomic_io.PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Give output a place that you can write to."
        ) from None
    try:
        with atomic_io.replacing(target, partial), file:
            yield file
    except OSError as error:
        raise OnwardError(
            f"Cannot write {path}: {error.strerror or error}.", "Check the disk, and try again."
        ) from None
