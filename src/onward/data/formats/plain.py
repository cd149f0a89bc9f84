"""Plain text: the whole file is one document."""

from collections.abc import Iterator
from pathlib import Path

from onward.data.formats.opening import check_is_text, open_text
from onward.data.rows import BadRow, LongText, Reading, Row, folded

_BLOCK_CHARACTERS = 2**16


def read_plain_text(path: Path, reading: Reading) -> Iterator[Row]:
    def blocks() -> Iterator[str]:
        with open_text(path) as file:
            block = file.read(_BLOCK_CHARACTERS)
            check_is_text(block, path)
            while block:
                yield block
                block = file.read(_BLOCK_CHARACTERS)

    with open_text(path) as file:
        cells = {folded(cell) for cell in file.readline(_BLOCK_CHARACTERS).split("\t")}
    # A spreadsheet gives a table with tabs the ending .txt.
    names = reading.usual_fields | {folded(name) for name in reading.named_fields if not name.isdigit()}
    if len(cells - {""}) > 1 and cells & names:
        cause = "this is the header of a table, but a file with this ending is read as plain text"
        raise BadRow(cause, "Give it the ending .tsv. If it is plain text, remove the line.").at(path, "line 1")
    if reading.named_fields:
        reading.remark("files read whole as plain text, on which the field keys have no effect", "")
    yield Row("", {"text": LongText(blocks)})
