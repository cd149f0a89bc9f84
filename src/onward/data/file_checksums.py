"""The checksums of data files. A file is read again only if it may have changed since this machine last read it."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from onward import signals
from onward.checksums import checksum_of_files
from onward.data.cache_root import from_own_start
from onward.data.memos import memo_path, recall_or_find
from onward.data.readers.opening import unreadable
from onward.errors import InputError

_SMALL_BYTES = 2**16  # such a file is read as quickly as its memo
# A write within one tick of the file system's clock leaves the times as they are. Some count only every other second.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.05, 2.0


class Stamp(NamedTuple):
    """A program may put a file's size and its time of modification back, but not its time of change."""

    size: int
    modified: int
    changed: int
    inode: int


class FileState(NamedTuple):
    path: str  # resolved
    stamp: Stamp
    checksum: str


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def let_settle(stamp: Stamp) -> None:
    """Returns once any further write would give the file another stamp."""
    tick = _TICK_SECONDS if stamp.changed % 10**9 else _COARSE_TICK_SECONDS
    time.sleep(min(tick, max(0.0, tick - (time.time() - stamp.changed / 1e9))))


def check_unchanged(path: Path, stamp: Stamp) -> None:
    """Or the cache would hold what was read under the checksum of other content."""
    now = stamp_of(path)
    if (now.size, now.modified) != (stamp.size, stamp.modified):
        raise InputError(f"{path} changed while it was being read.", "Launch again once it is fully written.")


def checksum_memo(path: str, stamp: Stamp) -> Path:
    return memo_path("file", [path, stamp])


def _plain_checksum(path: Path) -> str:
    return checksum_of_files([path])


def file_states(paths: Sequence[Path], read: Callable[[Path], str] = _plain_checksum) -> dict[Path, FileState]:
    """Processes that share the cache share the reading: each first takes the files that no other is at."""
    states: dict[Path, FileState] = {}
    for wait in (False, True):
        for path in from_own_start([path for path in paths if path not in states]):
            signals.leave_if_stopped()
            try:
                if state := _state_of(path, read, wait=wait):
                    states[path] = state
            except OSError as error:
                raise unreadable(path, error) from None
    return {path: states[path] for path in paths}


def _state_of(path: Path, read: Callable[[Path], str], *, wait: bool) -> FileState | None:
    resolved, stamp = os.path.realpath(path), stamp_of(path)
    if stamp.size < _SMALL_BYTES:
        return FileState(resolved, stamp, _plain_checksum(path))
    found = recall_or_find(checksum_memo(resolved, stamp), functools.partial(_read, path, stamp, read), wait=wait)
    return None if found is None else FileState(resolved, stamp, found.decode())


def _read(path: Path, stamp: Stamp, read: Callable[[Path], str]) -> bytes:
    let_settle(stamp)
    checksum = read(path)
    check_unchanged(path, stamp)
    return checksum.encode()
