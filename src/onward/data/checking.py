"""Reads all of a run's data and its token cache, which a launch checks only as far as it reads them."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from onward import atomic_io
from onward.checksums import checksum_of_files
from onward.data.cache import check_entry
from onward.data.cache_root import MEMOS, own_folder
from onward.data.file_checksums import FileState, Stamp, checksum_memo, stamp_of
from onward.data.memos import forget, memo_path, recall, write_checked
from onward.stages import stage


class DataCheck(NamedTuple):
    name: str
    status: str  # ok, damaged, changed or absent
    detail: str = ""


def note_files(key: str, files: Iterable[FileState]) -> None:
    """Which files of this machine the cache's entry was last found for. A run's own record holds for any machine."""
    path, content = memo_path("sources", key), json.dumps(list(files)).encode()
    if recall(path) != content:
        with contextlib.suppress(OSError):  # in a cache that is read-only, those of its builder stay
            own_folder(MEMOS)
            write_checked(path, content)


def check_data(keys: Iterable[str]) -> Iterator[DataCheck]:
    """`keys` are those of a run's entries in the cache."""
    for key in dict.fromkeys(keys):
        with stage("Checking the token cache"):
            folder, fault = check_entry(key)
        if folder is None:
            yield DataCheck(f"The token cache {key}", "absent", "a launch on this machine builds it")
        else:
            detail = f"{fault}; the next launch builds it again" if fault else ""
            yield DataCheck(f"The token cache in {folder}", "damaged" if fault else "ok", detail)
        for path, stamp, checksum in json.loads(recall(memo_path("sources", key)) or "[]"):
            with stage(f"Checking {path}"):
                result = _check_file(FileState(path, Stamp(*stamp), checksum))
            yield result


def _check_file(state: FileState) -> DataCheck:
    path = Path(state.path)
    if not os.path.isfile(path):
        return DataCheck(state.path, "absent", "it has been moved or deleted since the last launch")
    try:
        stamp, checksum = stamp_of(path), checksum_of_files([path])
    except OSError as error:
        raise atomic_io.unreadable(path, error) from None
    if checksum == state.checksum:
        return DataCheck(state.path, "ok")
    if (stamp.size, stamp.modified) != (state.stamp.size, state.stamp.modified):
        return DataCheck(state.path, "changed", "it has been written to since the last launch")
    forget(checksum_memo(state.path, stamp))
    return DataCheck(state.path, "damaged", "it does not match its checksum, though its size and its time are the same")
