"""One run holds a folder. The system drops the lock with its process, so a kill leaves nothing to clean up."""

import errno
import fcntl
import os
import time
from pathlib import Path

from onward import console
from onward.errors import InputError

LOCK = ".lock"
_PATIENCE_SECONDS = 1.0  # `onward status` holds the lock for an instant
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)

_held: set[int] = set()


def _forget_in_child() -> None:
    """A forked loader worker outlives a killed run by seconds, and would keep the restart out."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self._descriptor)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while not _try_lock(self._descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise InputError(
                        f"{folder} is in use: another process is running in it and holds its lock.",
                        "Stop that process or wait for it, or choose another output_dir.",
                    )
                time.sleep(0.05)
        except BaseException as error:
            self.release()
            if not isinstance(error, OSError) or error.errno not in _UNSUPPORTED:
                raise
            console.warn(f"The file system of {folder} has no locks. Make sure yourself that only one run uses it.")

    def release(self) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = -1


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(folder: Path) -> bool | None:
    """None where the file system cannot tell."""
    try:
        with (folder / LOCK).open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except OSError:
        return None
