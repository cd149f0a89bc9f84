"""From a `data` entry to the files or data sets that hold its rows."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward import signals
from onward.data.formats import READERS, ending_of, uncompressed_name
from onward.data.formats.opening import unreadable
from onward.data.formats.records import arrow_row, checked_rows
from onward.data.hub import HUB_PREFIX, class_names, load_data_set
from onward.data.rows import Reading, Row
from onward.errors import InputError
from onward.settings.values import DataEntry
from onward.store.checksums import checksum_of_files, new_checksum

GivenRows = Mapping[str, Iterable[Mapping[str, Any]]]

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_FORMATS = f"onward reads {', '.join(READERS)}, also compressed as .gz or .zst."


@dataclass(frozen=True)
class Origin:
    """One file, data set or list of rows."""

    name: str
    format: str
    checksum: str
    read: Callable[[Reading], Iterator[Row]]
    path: Path | None = None  # of a file, or of a data set's local folder
    commit: str | None = None  # of a data set on the Hub
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each ClassLabel column, in its order


def find_origins(
    entry: DataEntry, given: GivenRows, *, held_out: bool, commit: str | None = None, output_dir: Path | None = None
) -> tuple[list[Origin], list[Path]]:
    """The entry's origins in a fixed order, and the files in its folder or glob that are no data."""
    if entry.path.startswith(HUB_PREFIX):
        return [_from_objects(entry.path, load_data_set(entry, held_out=held_out))], []
    for key in ("subset", "split", "revision"):
        if getattr(entry, key):
            raise InputError(f"{entry.path}: {key} is only for hf: data sets.", f"Leave {key} out.")
    if entry.path in given:
        return [_from_objects(entry.path, given[entry.path])], []
    files, others = _find_files(entry.path)
    return [_from_file(path) for path in files], others


def short_name(entry: DataEntry) -> str:
    """What to call an entry that has no `name`."""
    path = Path(entry.path.removeprefix(HUB_PREFIX))
    plain = next(part for part in (path, *path.parents) if not re.search(r"[*?]", str(part)))
    stem = uncompressed_name(plain).stem if ending_of(plain) in READERS else plain.name
    return "_".join(filter(None, (stem, entry.subset, entry.split)))


def _find_files(pattern: str) -> tuple[list[Path], list[Path]]:
    path = Path(os.path.expanduser(pattern))
    if os.path.isfile(path):
        if ending_of(path) not in READERS:
            raise InputError(f"The ending of {path} names no known format.", f"{_FORMATS} Rename or export it.")
        return [path], []
    if os.path.exists(path) and not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice.", "Save the data to a file.")
    matches = [str(path)] if os.path.isdir(path) else glob.glob(str(path), recursive=True)
    if not matches:
        hint = f" For a data set on the Hub, write hf:{pattern}." if re.fullmatch(r"[\w-]+/[\w-]+", pattern) else ""
        raise InputError(f"No file or folder matches {pattern}.", f"Check the path: it starts from {Path.cwd()}.{hint}")
    below = (glob.glob(os.path.join(glob.escape(match), "**"), recursive=True) for match in matches)
    names = {*matches, *(name for group in below for name in group)}
    found = sorted({Path(name) for name in names if not os.path.isdir(name)})
    files = [file for file in found if ending_of(file) in READERS and not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not files:
        raise InputError(f"{pattern} holds no data file.", _FORMATS)
    return files, sorted(set(found) - set(files))


def _from_file(path: Path) -> Origin:
    signals.leave_if_stopped()
    try:
        before = _stamp(path)
        checksum = checksum_of_files([path])
    except OSError as error:
        raise unreadable(path, error) from None

    def read(reading: Reading) -> Iterator[Row]:
        yield from READERS[ending_of(path)](path, reading)
        if _stamp(path) != before:  # or the cache would hold these tokens under the checksum of other content
            raise InputError(f"{path} changed while it was being read.", "Start again once it is fully written.")

    return Origin(str(path), ending_of(path), checksum, read, path)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _from_objects(name: str, records: Iterable[Any]) -> Origin:
    if isinstance(records, Iterator):
        records = list(records)  # read twice: for the checksum, then for the tokens

    def read(reading: Reading) -> Iterator[Row]:
        is_data_set = hasattr(records, "features")
        return checked_rows(name, _data_set_rows(records) if is_data_set else records)

    checksum = new_checksum()
    for row in read(Reading()):
        signals.leave_if_stopped()
        checksum.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
    classes = class_names(records) if hasattr(records, "features") else {}
    names = {column: list(numbered.values()) for column, numbered in classes.items()}
    return Origin(name, "objects", checksum.hexdigest(), read, class_names=names)


def _data_set_rows(data_set: Any) -> Iterator[dict[str, Any]]:
    names = class_names(data_set)
    for record in data_set:
        # `datasets` marks a row without a class by -1.
        classes = {key: names[key].get(record[key]) for key in names}
        yield arrow_row(record) | classes


def _as_json(value: Any) -> Any:
    """Other objects are never trained on, and their repr may hold an address that differs at each start."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
