"""Files of a folder that hold the same data twice: links, copies, and compressed or converted copies."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onward import signals
from onward.checksums import new_checksum
from onward.data.memos import remembered
from onward.data.readers import READERS, ending_of, is_plain_text, stem_of
from onward.data.readers.shards import is_shard
from onward.data.rows import LongText, Reading
from onward.errors import InputError

# The copy that is kept is the one whose format says most about its values.
_PREFERRED = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow")


def find_copies(checksums: Mapping[Path, str]) -> dict[Path, Path]:
    """Each copy among these files, and the file that is read in its place."""
    copies: dict[Path, Path] = {}
    by_content: dict[str, Path] = {}
    namesakes: defaultdict[tuple[object, ...], list[Path]] = defaultdict(list)
    for path in sorted(checksums, key=_preference):
        original = by_content.setdefault(checksums[path], path)
        if original != path and path.stat().st_size:
            copies[path] = original
        elif not is_shard(path):
            # A folder may be named after the format of its files.
            folders = [part for part in path.parent.parts if f".{part.lower()}" not in READERS]
            namesakes[*folders, stem_of(path), is_plain_text(path)].append(path)
    for first, *others in namesakes.values():
        for other in others:
            grounds = [(ending_of(path), checksums[path]) for path in (other, first)]
            if remembered("copy", grounds, functools.partial(_is_copy, other, first), size=other.stat().st_size):
                copies[other] = first
    return copies


def _preference(path: Path) -> tuple[int, bool]:
    ending = ending_of(path)
    return _PREFERRED.index(ending) if ending in _PREFERRED else len(_PREFERRED), path.suffix.lower() != ending


def _is_copy(path: Path, original: Path) -> bool:
    """Whether the file holds the original's first row, and as many rows."""
    rows = _row_texts(original)
    first = next(rows, None)
    if not first:
        return False
    count, has_first = 0, False
    for texts in _row_texts(path):
        count += 1
        has_first = has_first or first <= texts
    if not has_first:
        return False
    # Read without field names, a table may give its header as a row.
    surplus = count - 1 - sum(1 for _ in rows)
    if abs(surplus) > (1 if {ending_of(path), ending_of(original)} & {".csv", ".tsv"} else 0):
        raise InputError(
            f"{path} looks like a copy of {original}, but it has another number of rows.",
            "Remove one of them, or give the files that you mean.",
        )
    return True


def _row_texts(path: Path) -> Iterator[set[str]]:
    reading = Reading(usual_fields=frozenset(("text", "prompt", "instruction", "question", "messages", "label")))
    for row in READERS[ending_of(path)](path, reading):
        signals.leave_if_stopped()
        yield set(_texts(row.fields))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(("[", "{")):  # a table's cell holds a list as JSON
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, LongText):
        checksum = new_checksum()
        for block in value.blocks():
            checksum.update(block.encode())
        yield checksum.hexdigest()
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif type(value) in (str, int) and str(value).strip():
        yield str(value).strip()
