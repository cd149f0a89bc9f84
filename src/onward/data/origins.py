"""From a `data` entry to the files or data sets that hold its rows."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import console, signals
from onward.checksums import checksum_of_files, new_checksum
from onward.data import hub
from onward.data.copies import find_copies
from onward.data.folders import find_files
from onward.data.hub import HUB_PREFIX
from onward.data.readers import READERS, ending_of, stem_of
from onward.data.readers.impostors import check_is_not_placeholder
from onward.data.readers.opening import unreadable
from onward.data.readers.parquet import read_columns, stored_class_names
from onward.data.readers.records import checked_rows
from onward.data.rows import Reading, Row
from onward.errors import InputError
from onward.settings.values import DataEntry

GivenRows = Mapping[str, Iterable[Mapping[str, Any]]]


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
    """The entry's origins in a fixed order, and what is passed over in its folder or glob."""
    if entry.path.startswith(HUB_PREFIX):
        data_set, found = hub.load_data_set(entry, held_out=held_out, commit=commit)
        # Commits are recorded by name, and one data set may be given at two revisions.
        name = entry.path if hub.follows_main(entry) else f"{entry.path}@{entry.revision}"
        return [replace(_from_objects(name, data_set), path=hub.local_folder(entry), commit=found)], []
    for key in ("subset", "split", "revision"):
        if getattr(entry, key):
            raise InputError(f"{entry.path}: {key} is only for hf: data sets.", f"Leave {key} out.")
    if entry.path in given:
        return [_from_objects(entry.path, given[entry.path])], []
    files, others = find_files(entry.path, held_out=held_out, output_dir=output_dir)
    origins = {path: _from_file(path) for path in files}
    copies = find_copies({path: origin.checksum for path, origin in origins.items()})
    if copies:
        copy, original = min(copies.items())
        count = console.counted(len(copies), "file")
        console.note(f"{entry.path}: passing over {count} with the data of another (first: {copy}, as {original}).")
    return [origin for path, origin in origins.items() if path not in copies], [*others, *sorted(copies)]


def short_name(entry: DataEntry) -> str:
    """What to call an entry that has no `name`."""
    path = Path(entry.path.removeprefix(HUB_PREFIX))
    plain = next(part for part in (path, *path.parents) if not re.search(r"[*?]", str(part)))
    stem = stem_of(plain) if ending_of(plain) in READERS else plain.name
    return "_".join(filter(None, (stem, entry.subset, entry.split)))


def _from_file(path: Path) -> Origin:
    signals.leave_if_stopped()
    check_is_not_placeholder(path)
    try:
        before = _stamp(path)
        checksum = checksum_of_files([path])
    except OSError as error:
        raise unreadable(path, error) from None

    def read(reading: Reading) -> Iterator[Row]:
        yield from READERS[ending_of(path)](path, reading)
        if _stamp(path) != before:  # or the cache would hold these tokens under the checksum of other content
            raise InputError(f"{path} changed while it was being read.", "Start again once it is fully written.")

    names = stored_class_names(path) if READERS[ending_of(path)] is read_columns else {}
    return Origin(str(path), ending_of(path), checksum, read, path, class_names=names)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _from_objects(name: str, records: Iterable[Any]) -> Origin:
    if isinstance(records, Iterator):
        records = list(records)  # read twice: for the checksum, then for the tokens

    is_data_set = hasattr(records, "features")

    def read(reading: Reading) -> Iterator[Row]:
        return checked_rows(name, hub.data_set_rows(records, reading) if is_data_set else records)

    checksum = new_checksum()
    for row in read(Reading()):
        signals.leave_if_stopped()
        checksum.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
    names = hub.class_names(records) if is_data_set else {}
    return Origin(name, "objects", checksum.hexdigest(), read, class_names=names)


def _as_json(value: Any) -> Any:
    """Other objects are never trained on, and their repr may hold an address that differs at each start."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
