"""Writes that survive a kill or a power cut."""

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from onward.errors import OnwardError
from onward.store.checksums import new_checksum

PARTIAL_SUFFIX = ".partial"

_REMEDIES = {
    errno.ENOSPC: "Free some space or lower save_total_limit",
    errno.EDQUOT: "Free some of your quota or lower save_total_limit",
    errno.EROFS: "Make the folder writable or move it",
    errno.EACCES: "Make the folder writable or move it",
    errno.EPERM: "Make the folder writable or move it",
}


class FileEntry(TypedDict):
    bytes: int
    xxh3_128: str


def json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=1) + "\n").encode()


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> FileEntry:
    """Write and fsync, taking the checksum in the same sweep."""
    checksum = new_checksum()
    with path.open("wb") as file:
        for block in blocks:
            checksum.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "xxh3_128": checksum.hexdigest()}


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, whole."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    write_file(partial, [content])
    os.replace(partial, path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems keep a folder's entries durable themselves, and refuse the call.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into an error that says what to do."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the file system")
        raise OnwardError(
            f"Cannot write {what}: {error.strerror or error}.",
            f"{remedy}, then run the same command. Earlier checkpoints are whole.",
        ) from error
