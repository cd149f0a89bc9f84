"""Plain text: the whole file is one document."""

from collections.abc import Iterator
from pathlib import Path

from onward.data.formats.opening import check_is_text, open_text
from onward.data.rows import LongText, Reading, Row

_BLOCK_CHARACTERS = 2**16


def read_plain_text(path: Path, reading: Reading) -> Iterator[Row]:
    def blocks() -> Iterator[str]:
        with open_text(path) as file:
            block = file.read(_BLOCK_CHARACTERS)
            check_is_text(block, path)
            while block:
                yield block
                block = file.read(_BLOCK_CHARACTERS)

    yield Row("", {"text": LongText(blocks)})
