"""Stop signals. They only set a flag, which the loop reads between passes, where the state is whole."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from onward import console
from onward.errors import Stopped

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))

_received: list[int] = []


def received() -> str | None:
    """The name of the first stop signal that has arrived, if any."""
    return signal.Signals(_received[0]).name if _received else None


def leave_if_stopped() -> None:
    """For long work before the first step, when there is nothing to save yet."""
    if name := received():
        console.note(f"{name} arrived before training began. Run the same command to carry on.")
        raise Stopped(name)


def _remember(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)
    if number == signal.SIGINT and not console.is_silent():
        with contextlib.suppress(OSError):  # not by print, which this handler may have interrupted
            os.write(2, b"\nStopping at the next safe point. Ctrl-C again leaves at once, without a save.\n")


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """Catch stop signals within the block. It nests, and does nothing off the main thread, which gets no signals."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _remember:
        yield
        return
    previous = {number: signal.signal(number, _remember) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        if _received:
            atexit.unregister(_keep_exit_code)
            atexit.register(_keep_exit_code)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


def _keep_exit_code() -> None:
    """Unloading torch takes a second, in which a scheduler's second SIGTERM would turn exit 75 into a kill."""
    for number in set(STOP_SIGNALS) - {signal.SIGINT}:
        signal.signal(number, signal.SIG_IGN)


def ignore() -> None:
    """For loader workers, whose death by a signal would raise in the main process, in the middle of its save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold stop signals back, so that a process started within the block is deaf to them from its first instant."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
