"""From a `data` entry to the files or datasets that hold its rows."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from onward.data.rows import Reading, Row, checked_rows
from onward.errors import InputError
from onward.settings.values import DataEntry

GivenRows = Mapping[str, Iterable[Mapping[str, Any]]]


@dataclass(frozen=True)
class Origin:
    """One file, dataset or list of rows."""

    name: str
    format: str
    checksum: str
    path: Path | None = None  # of a file, or of a dataset's local folder
    commit: str | None = None  # of a dataset on the Hub
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each ClassLabel column, in its order
    objects: Iterable[Any] | None = None  # the rows, if they are not read from a file
    stamp: tuple[int, int] | None = None  # the file's size and time when its checksum was taken

    def read(self, reading: Reading) -> Iterator[Row]:
        if self.objects is not None:
            yield from _rows_of_objects(self.name, self.objects, reading)
            return
        assert self.path is not None
        yield from READERS[self.format](self.path, reading)
        if _stamp(self.path) != self.stamp:  # or the cache would hold these tokens under the checksum of other content
            raise InputError(f"{self.path} changed while it was being read.", "Launch again once it is fully written.")


def find_origins(
    entry: DataEntry, given: GivenRows, *, held_out: bool, commit: str | None = None, output_dir: Path | None = None
) -> tuple[list[Origin], list[Path]]:
    """The entry's origins in a fixed order, and what is ignored in its folder or glob."""
    if entry.path.startswith(HUB_PREFIX):
        dataset, found = hub.load_split(entry, held_out=held_out, commit=commit)
        # Commits are recorded by name, and one dataset may be given at two revisions.
        name = entry.path if hub.follows_main(entry) else f"{entry.path}@{entry.revision}"
        return [replace(_from_objects(name, dataset), path=hub.local_folder(entry), commit=found)], []
    for key in ("subset", "split", "revision"):
        if getattr(entry, key):
            raise InputError(f"{entry.path}: {key} is only for hf: datasets.", f"Leave {key} out.")
    if entry.path in given:
        return [_from_objects(entry.path, given[entry.path])], []
    files, others = find_files(entry.path, held_out=held_out, output_dir=output_dir)
    origins = {path: _from_file(path) for path in files}
    copies = find_copies({path: origin.checksum for path, origin in origins.items()})
    if copies:
        copy, original = min(copies.items())
        count = console.counted(len(copies), "file")
        console.note(f"{entry.path}: ignoring {count} with the data of another (first: {copy}, as {original}).")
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
        stamp = _stamp(path)
        checksum = checksum_of_files([path])
    except OSError as error:
        raise unreadable(path, error) from None
    names = stored_class_names(path) if READERS[ending_of(path)] is read_columns else {}
    return Origin(str(path), ending_of(path), checksum, path, class_names=names, stamp=stamp)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _from_objects(name: str, objects: Iterable[Any]) -> Origin:
    if isinstance(objects, Iterator):
        objects = list(objects)  # they are read twice: for the checksum, then for the tokens
    checksum = new_checksum()
    for row in _rows_of_objects(name, objects, Reading()):
        signals.leave_if_stopped()
        checksum.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
    names = hub.class_names(objects) if hasattr(objects, "features") else {}
    return Origin(name, "objects", checksum.hexdigest(), class_names=names, objects=objects)


def _rows_of_objects(name: str, objects: Iterable[Any], reading: Reading) -> Iterator[Row]:
    is_dataset = hasattr(objects, "features")
    return checked_rows(name, hub.dataset_rows(objects, reading) if is_dataset else objects)


def _as_json(value: Any) -> Any:
    """Other objects are never trained on, and their repr may hold an address that differs at each launch."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
