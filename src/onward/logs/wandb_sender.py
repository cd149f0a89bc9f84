"""The process that talks to Weights & Biases, whose client blocks in an outage: at its start, its end and at exit.

Its stdin has JSON Lines: the run, its rows, and its ending. Its stdout has what the user should hear.
"""

import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TextIO

import psutil

from onward import atomic_io
from onward.errors import EXIT_FAILED, EXIT_STOPPED

STEP = "train/global_step"

# How long W&B's server may hold the exit up. After a stop, a next launch is sure to come.
_FINISHED_SECONDS, _STOPPED_SECONDS = 10.0, 5.0

WandbRow = dict[str, float]


def position(row: Mapping[str, float]) -> list[int]:
    """In the log, where a step's evaluation follows its training entry."""
    return [int(row[STEP]), int(any(key.startswith("eval/") for key in row))]


def read_delivered(path: Path, run_id: str) -> list[int] | None:
    """The position up to which an earlier launch has seen its rows delivered."""
    try:
        step, is_evaluation = json.loads(path.read_bytes())[run_id]
        return [int(step), int(is_evaluation)]
    except (OSError, ValueError, KeyError, TypeError):
        return None


class _Sender:
    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._job = json.loads(sys.stdin.readline())
        self._rows: queue.SimpleQueue[WandbRow | None] = queue.SimpleQueue()
        self._exit_code = EXIT_FAILED  # which stands if the run is killed
        self._needs_server = threading.Event()

    def listen(self) -> None:
        """Takes rows as fast as they come, so that training never waits. After the last, it limits the time left."""
        with contextlib.suppress(ValueError):  # a line that a kill has cut short
            for message in map(json.loads, sys.stdin):
                if "exit_code" in message:
                    self._exit_code = message["exit_code"]
                    break
                self._rows.put(message["row"])
        self._rows.put(None)
        self._needs_server.wait()
        seconds = _STOPPED_SECONDS if self._exit_code else _FINISHED_SECONDS
        time.sleep(seconds)
        self.leave(f"no answer within {seconds:.0f} s")

    def send(self) -> None:
        import wandb

        mode = wandb.setup().settings.mode
        if mode == "disabled":
            return
        if mode not in ("offline", "dryrun"):
            self._needs_server.set()
        settings = wandb.Settings(console="off", x_stats_pid=os.getppid(), program=self._job["program"])
        run = wandb.init(**self._job["run"], resume="allow", settings=settings)
        self._tell(note=f"W&B keeps this run offline, in {Path(run.dir).parent}." if run.offline else f"W&B: {run.url}")
        run.define_metric("*", step_metric=STEP)
        record = Path(self._job["record"])
        recorded, summary = read_delivered(record, run.id), dict(run.summary) if run.resumed else {}
        last = recorded
        for row in iter(self._rows.get, None):
            if not _is_delivered(row, summary, recorded):
                run.log(dict(row))
            last = max(last or [], position(row))
        if self._exit_code == EXIT_STOPPED:
            run.mark_preempting()
        run.finish(exit_code=self._exit_code)
        wandb.teardown()  # which waits until the service has closed its files
        if last:
            atomic_io.replace_file(record, atomic_io.json_bytes({run.id: last}))

    def _tell(self, **reply: str) -> None:
        with contextlib.suppress(OSError):  # the run has gone
            print(json.dumps(reply), file=self._replies, flush=True)

    def leave(self, failure: str | None = None) -> NoReturn:
        """With W&B's own service, and without its exit handlers, which wait for the server."""
        if failure:
            self._tell(failure=failure[:300])
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(EXIT_FAILED if failure else 0)


def _is_delivered(row: WandbRow, summary: Mapping[str, Any], recorded: list[int] | None) -> bool:
    """W&B cannot take a row back. The server's summary, which has each key's last value, knows best what it holds."""
    if STEP not in summary:
        return recorded is not None and position(row) <= recorded
    step, is_evaluation = position(row)
    if step == summary[STEP] and is_evaluation:
        return all(summary.get(key) == value for key, value in row.items())
    return bool(step <= summary[STEP])


def _serve() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's, to the whole job
        signal.signal(number, signal.SIG_IGN)
    sender = _Sender(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # so that nothing of W&B's gets among the replies
    threading.Thread(target=sender.listen, daemon=True).start()
    try:
        sender.send()
    except Exception as error:
        sender.leave(str(error) or repr(error))
    sender.leave()


if __name__ == "__main__":
    _serve()
