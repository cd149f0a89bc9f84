"""Calls a function of `compare.worker` in a fresh process, which stops when this one is told to and dies with it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from onward import signals
from onward.errors import EXIT_FAILED, InputError, OnwardError, Stopped, TemporaryError

_POLL_SECONDS = 0.1
_STDERR = 2
_ERRORS = {kind.exit_code: kind for kind in (InputError, TemporaryError, OnwardError)}


def call_apart(function: str, **arguments: Any) -> Any:
    """Arguments and result travel as JSON. The function's errors and stops are raised here."""
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        request, reply = Path(folder, "request.json"), Path(folder, "reply.json")
        request.write_text(json.dumps({"function": function, "arguments": arguments}))
        command = [sys.executable, "-P", "-m", __name__, str(request), str(reply)]
        with signals.deferred():
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=_STDERR)
        with child:
            _wait(child)
        if not reply.is_file():
            raise _death(child.returncode)
        answer = json.loads(reply.read_text())
    if "stopped" in answer:
        raise Stopped(answer["stopped"])
    if "cause" in answer:
        raise _ERRORS[answer["exit_code"]](answer["cause"], answer["remedy"])
    return answer["result"]


def _wait(child: subprocess.Popen[bytes]) -> None:
    while child.returncode is None and not signals.received():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
    child.terminate()  # which has it save and stop, and does nothing if it has ended
    child.wait()


def _death(code: int) -> OnwardError:
    if code == -signal.SIGKILL:
        return OnwardError("Its process was killed, as happens when memory runs out.", "Lower memory_budget.")
    return OnwardError(f"Its process ended with {'signal' if code < 0 else 'exit code'} {abs(code)}.")


def _serve(request: Path, reply: Path) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    asked = json.loads(request.read_text())
    with signals.catching():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and answers for both
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        from onward.compare import worker

        try:
            answer = {"result": getattr(worker, asked["function"])(**asked["arguments"])}
        except Stopped as stop:
            answer = {"stopped": stop.reason}
        except OnwardError as error:
            answer = {"cause": error.cause, "remedy": error.remedy, "exit_code": error.exit_code}
        reply.write_text(json.dumps(answer))


def _die_with_parent() -> None:
    """An orphan would hold its run's lock against the restart. Checkpoints survive an end at any instant."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(EXIT_FAILED)


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
