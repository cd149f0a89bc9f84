"""A file, compressed or not, as bytes or as text."""

import contextlib
import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from onward.errors import InputError
from onward.text_files import decoded

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")
_BLOCK_CHARACTERS = 2**16


def _open_zstd(path: Path) -> Any:
    # Some published corpora are packed with `zstd --long=31`, whose window is past the decoder's default limit.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.open(path, options={window: window.bounds()[1]})


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".zst": _open_zstd, ".zstd": _open_zstd}


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A failure to read, within the block too, names its cause."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except EOFError:
        raise InputError(
            f"Cannot read {path}: it is cut off before the end of its compressed data.", "Copy or download it again."
        ) from None
    except (OSError, zlib.error, zstd.ZstdError) as error:
        raise unreadable(path, error) from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as stream, decoded(stream) as file:
            yield file
    except UnicodeDecodeError as error:
        raise not_utf8(path, error.reason) from None


def unreadable(path: Path, error: Exception) -> InputError:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return InputError(f"Cannot read {path}: {cause}.", "Check that it is whole, readable, and what its ending says.")


def not_utf8(path: Path, reason: str) -> InputError:
    """The decoder works in blocks, so the line of its complaint takes a second look."""
    line = 1
    with open_bytes(path) as stream, decoded(stream, errors="surrogateescape") as file:
        while block := file.read(_BLOCK_CHARACTERS):
            fault = _NOT_UTF8.search(block)
            line += block.count("\n", 0, fault.start() if fault else None)
            if fault:
                break
    return InputError(
        f"{path}, line {line}: this is not UTF-8 text ({reason}). It may be UTF-16, a Windows code page, or damaged.",
        'Save the file as UTF-8 (in a spreadsheet: "CSV UTF-8"), or copy it again.',
    )


def check_has_no_gap(text: str, path: Path) -> None:
    """A crash or an unfinished download leaves a run of zero bytes, which is valid UTF-8."""
    if "\0" in text and re.search("\0.?\0.?\0", text):
        raise not_utf8(path, "a run of zero bytes")
