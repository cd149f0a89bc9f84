"""Standard streams that may be closed, full or broken at any moment, at no cost to a run or its exit code."""

import atexit
import contextlib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

# A pipe without a reader, a terminal that was closed, or a descriptor that is not open.
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EBADF)


class Forgiving:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None  # by which a reader that is still there has missed some output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiven():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    @contextlib.contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_gone = error.errno in _READER_GONE
            if not is_gone:
                self.failure = error
            with contextlib.suppress(OSError, AttributeError):  # a stream that is not a file
                self._drop_pending(for_good=is_gone)
        except ValueError:
            if not getattr(self._stream, "closed", False):
                raise

    def _drop_pending(self, *, for_good: bool) -> None:
        """Or Python's last flush would fail on it, and exit 120. A full disk may have room again later."""
        descriptor = self._stream.fileno()
        with open(os.devnull, "wb") as null, open(os.dup(descriptor), "wb") as original:
            os.dup2(null.fileno(), descriptor)
            self._stream.flush()
            if not for_good:
                os.dup2(original.fileno(), descriptor)


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Within the block no write to stdout or stderr fails, be it onward's, a library's or the user's. It nests."""
    _fill_closed_descriptors()
    atexit.unregister(flush)
    atexit.register(flush)
    with _replaced("stdout"), _replaced("stderr"):
        yield


@contextlib.contextmanager
def _replaced(name: str) -> Iterator[None]:
    original = getattr(sys, name)
    if isinstance(original, Forgiving):
        yield
        return
    stream = Forgiving(original or open(os.devnull, "w"))  # noqa: SIM115 (log handlers may keep it)
    setattr(sys, name, stream)
    try:
        yield
    finally:
        stream.flush()
        if getattr(sys, name) is stream:
            setattr(sys, name, original)


def _fill_closed_descriptors() -> None:
    """Or a checkpoint's file could get the number of stderr, and with it the messages of native code."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            Forgiving(stream).flush()


def lost_output() -> OSError | None:
    """Within `forgiving`: why stdout is incomplete, as on a full disk. A reader that left has lost nothing."""
    flush()
    return sys.stdout.failure if isinstance(sys.stdout, Forgiving) else None
