"""Launches of the doctor's job. Each is `onward train` in a process of its own, as a user starts it."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onward import signals
from onward.errors import TemporaryError

_PATIENCE_SECONDS = 300
_POLL_SECONDS = 0.01
_LINES_KEPT = 30


class FailedLaunch(Exception):
    def __init__(self, cause: str, output: str) -> None:
        super().__init__(cause)
        self.last_lines = "\n".join(output.splitlines()[-_LINES_KEPT:])


def leave_if_stopped() -> None:
    if name := signals.received():
        raise TemporaryError(f"The doctor was stopped by {name}.", "Run the same command to start it again.")


def train(settings: Mapping[str, Any], run: Path, kill_when: Callable[[], bool] = bool) -> None:
    """To the end, or until `kill_when` holds: the process then gets SIGKILL, and no chance to save."""
    flags = [f"--{key}={value}" for key, value in {**settings, "output_dir": run}.items()]
    command = [sys.executable, "-P", "-m", "onward", "train", *flags]  # -P: no user's random.py in place of Python's
    log, deadline = run.with_suffix(".txt"), time.monotonic() + _PATIENCE_SECONDS
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        while (code := process.poll()) is None:
            leave_if_stopped()
            if kill_when():
                return
            if time.monotonic() > deadline:
                cause = f"a small job did not end within {_PATIENCE_SECONDS} seconds"
                raise FailedLaunch(cause, log.read_text(errors="replace"))
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()
        process.wait()
    leave_if_stopped()  # Ctrl-C reaches the job too
    if code:
        ending = f"signal {-code}" if code < 0 else f"exit code {code}"
        raise FailedLaunch(f"a small job ended with {ending}", log.read_text(errors="replace"))
