"""The one way in which bytes become text, for data and for logs."""

import io
from typing import IO, Literal, TextIO

BYTE_ORDER_MARK = "\ufeff"  # files that were joined with `cat` keep theirs at the start of a line


def decoded(stream: IO[bytes], errors: Literal["strict", "replace", "surrogateescape"] = "strict") -> TextIO:
    """UTF-8 without its byte-order mark, and with line ends of every kind as a newline."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors=errors)
