"""From a `data` entry to the files or datasets that hold its rows."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import console, signals
from onward.checksums import new_checksum
from onward.data import hub
from onward.data.blocks import checksum_with_blocks
from onward.data.copies import find_copies
from onward.data.file_checksums import FileState, check_unchanged, file_states, let_settle, stamp_of
from onward.data.folders import find_files
from onward.data.hub import HUB_PREFIX
from onward.data.memos import remembered
from onward.data.readers import READERS, ending_of, stem_of
from onward.data.readers.impostors import check_is_not_placeholder
from onward.data.readers.parquet import read_columns, stored_class_names
from onward.data.readers.shards import INDEX, SHARD, Shard, is_shard, read_header
from onward.data.rows import Reading, Row, checked_rows
from onward.errors import InputError
from onward.settings.values import DataEntry

GivenRows = Mapping[str, Iterable[Mapping[str, Any]]]

_WALKING_COST = 64  # of a dataset's byte, beside that of a token in an array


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
    files: tuple[FileState, ...] = ()  # as they were when the checksum was taken
    size: int = 0  # in bytes, where it is known
    shard: Shard | None = None

    def read(self, reading: Reading) -> Iterator[Row]:
        if self.objects is not None:
            yield from _rows_of_objects(self.name, self.objects, reading)
            return
        assert self.path is not None
        if self.shard:
            raise InputError(f"{self.path} is a token shard, which has no rows.", "Give a file of prompts or chats.")
        yield from READERS[self.format](self.path, reading)
        check_unchanged(self.path, self.files[0].stamp)


def find_origins(
    entry: DataEntry, given: GivenRows, *, held_out: bool, commit: str | None = None, output_dir: Path | None = None
) -> tuple[list[Origin], list[Path]]:
    """The entry's origins in a fixed order, and what is ignored in its folder or glob."""
    if entry.path.startswith(HUB_PREFIX):
        dataset, found = hub.load_split(entry, held_out=held_out, commit=commit)
        # Commits are recorded by name, and one dataset may be given at two revisions.
        name = entry.path if hub.follows_main(entry) else f"{entry.path}@{entry.revision}"
        return [replace(_from_dataset(name, dataset, entry), path=hub.local_folder(entry), commit=found)], []
    for key in ("subset", "split", "revision"):
        if getattr(entry, key):
            raise InputError(f"{entry.path}: {key} is only for hf: datasets.", f"Leave {key} out.")
    if entry.path in given:
        return [_from_objects(entry.path, given[entry.path])], []
    files, others = find_files(entry.path, held_out=held_out, output_dir=output_dir)
    origins = _from_shards(files) if is_shard(files[0]) else _from_files(files)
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
    stem = stem_of(plain) if ending_of(plain) in (*READERS, SHARD, INDEX) else plain.name
    return "_".join(filter(None, (stem, entry.subset, entry.split)))


def _from_files(paths: Sequence[Path]) -> dict[Path, Origin]:
    for path in paths:
        signals.leave_if_stopped()
        check_is_not_placeholder(path)
    origins = {}
    for path, state in file_states(paths).items():
        names = stored_class_names(path) if READERS[ending_of(path)] is read_columns else {}
        origins[path] = Origin(
            str(path), ending_of(path), state.checksum, path, class_names=names, files=(state,), size=state.stamp.size
        )
    return origins


def _from_shards(paths: Sequence[Path]) -> dict[Path, Origin]:
    shards = [read_header(path) for path in paths]
    states = file_states(paths, checksum_with_blocks)
    states |= file_states([shard.index_path for shard in shards if shard.index_path])
    origins = {}
    for shard in shards:
        files = tuple(states[path] for path in (shard.path, shard.index_path) if path)
        checksum = new_checksum(" ".join(state.checksum for state in files).encode()).hexdigest()
        size = files[0].stamp.size
        origins[shard.path] = Origin(str(shard.path), SHARD, checksum, shard.path, files=files, size=size, shard=shard)
    return origins


def _from_dataset(name: str, dataset: Any, entry: DataEntry) -> Origin:
    """Its rows are walked only if its files, or the way in which they are shown, are new to this machine."""
    stamps = {os.path.realpath(one["filename"]): stamp_of(Path(one["filename"])) for one in dataset.cache_files}
    size = sum(stamp.size for stamp in stamps.values())

    def walk() -> str:
        for stamp in stamps.values():
            let_settle(stamp)
        return _checksum_of_rows(name, dataset)

    grounds = [list(stamps.items()), entry.split, len(dataset), hub.describe_view(dataset)]
    checksum = remembered("rows", grounds, walk, size=_WALKING_COST * size)
    return Origin(name, "objects", checksum, class_names=hub.class_names(dataset), objects=dataset, size=size)


def _from_objects(name: str, objects: Iterable[Any]) -> Origin:
    if isinstance(objects, Iterator):
        objects = list(objects)  # they are read twice: for the checksum, then for the tokens
    names = hub.class_names(objects) if hasattr(objects, "features") else {}
    return Origin(name, "objects", _checksum_of_rows(name, objects), class_names=names, objects=objects)


def _checksum_of_rows(name: str, objects: Iterable[Any]) -> str:
    checksum = new_checksum()
    for row in _rows_of_objects(name, objects, Reading()):
        signals.leave_if_stopped()
        checksum.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
    return checksum.hexdigest()


def _rows_of_objects(name: str, objects: Iterable[Any], reading: Reading) -> Iterator[Row]:
    is_dataset = hasattr(objects, "features")
    return checked_rows(name, hub.dataset_rows(objects, reading) if is_dataset else objects)


def _as_json(value: Any) -> Any:
    """Other objects are never trained on, and their repr may hold an address that differs at each launch."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
