"""A file, compressed or not, as text."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from onward.errors import InputError

_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")
_BLOCK_CHARACTERS = 2**16


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".zst": _open_zstd, ".zstd": _open_zstd}


def open_bytes(path: Path) -> Any:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends of every kind read as a newline. A failure to read, within the block too, names its cause."""
    try:
        try:
            with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError:
            raise not_utf8(path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> InputError:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return InputError(f"Cannot read {path}: {cause}.", "Check that it is whole, readable, and what its ending says.")


def not_utf8(path: Path) -> InputError:
    """The decoder works in blocks, so the line of its complaint takes a second look."""
    line = 1
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="surrogateescape") as file:
        while block := file.read(_BLOCK_CHARACTERS):
            fault = _NOT_UTF8.search(block)
            line += block.count("\n", 0, fault.start() if fault else None)
            if fault:
                break
    return InputError(
        f"{path}, line {line}: this is not UTF-8 text, or has a zero byte. It may be UTF-16 or a Windows code page.",
        'Save the file as UTF-8 (in a spreadsheet: "CSV UTF-8"). If it is compressed, end its name in .gz or .zst.',
    )


def check_is_text(start: str, path: Path) -> None:
    """UTF-16 and most binary files can pass for UTF-8, but for their zero bytes."""
    if "\x00" in start[:_BLOCK_CHARACTERS]:
        raise not_utf8(path)
