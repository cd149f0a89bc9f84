"""Stop signals. They only set a flag, which the loop reads between micro-batches, where the state is whole."""

import atexit
import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from onward import console, streams
from onward.errors import Stopped

_ALWAYS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# A hang-up, and the warnings of LSF, Grid Engine and a CPU time limit. These are caught only where they would kill,
# so that nohup and a script's own handler keep them.
_IF_FATAL = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (*_ALWAYS, *_IF_FATAL)

_LEAVING_SECONDS = 3.0  # after a KeyboardInterrupt, in which more Ctrl-Cs would only break the clean-up

_received: list[int] = []
_interrupted_at = -math.inf
_owns_process = False


def received() -> str | None:
    """The name of the first stop signal that has arrived, if any."""
    return signal.Signals(_received[0]).name if _received else None


def leave_if_stopped() -> None:
    """For long work before the first step, when there is nothing to save yet."""
    if name := received():
        console.note(f"{name} arrived before training began. Run the same command to resume.")
        raise Stopped(name)


def _remember(number: int, frame: FrameType | None) -> None:
    if number in _received:
        if number == signal.SIGINT:
            _interrupt(number, frame)
        return
    _received.append(number)
    if number == signal.SIGINT and not console.is_silent() and sys.__stderr__ is not None:
        with contextlib.suppress(OSError):  # not by print, which this handler may have interrupted
            os.write(2, b"\nStopping at the next safe point. Ctrl-C again leaves at once, without a save.\n")


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _interrupted_at
    if time.monotonic() - _interrupted_at > _LEAVING_SECONDS:
        _interrupted_at = time.monotonic()
        raise KeyboardInterrupt


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """Catch stop signals within the block. It nests, and catches none off the main thread, which gets no signals.

    A hang-up or a Ctrl-C often takes the terminal or the pipe's reader with it, so failed writes are forgiven too.
    """
    is_outermost = signal.getsignal(signal.SIGTERM) is not _remember
    can_catch = threading.current_thread() is threading.main_thread()
    with _handlers() if is_outermost and can_catch else contextlib.nullcontext(), streams.forgiving():
        yield


@contextlib.contextmanager
def _handlers() -> Iterator[None]:
    global _interrupted_at
    _interrupted_at = -math.inf
    fatal = [number for number in _IF_FATAL if signal.getsignal(number) is signal.SIG_DFL]
    previous = {number: signal.signal(number, _remember) for number in (*_ALWAYS, *fatal)}
    try:
        yield
    finally:
        if _received:
            atexit.unregister(_keep_exit_code)
            atexit.register(_keep_exit_code)
        if _received and _owns_process:
            ignore()
        else:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


@contextlib.contextmanager
def owning_process() -> Iterator[None]:
    """For a command with which the process ends. Once its exit code is known, no stop signal changes it."""
    global _owns_process
    _owns_process = True
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        ignore()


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
