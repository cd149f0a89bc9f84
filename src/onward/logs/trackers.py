"""TensorBoard and Weights & Biases, with one curve across restarts. Their failures never stop or hold up a run."""

import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onward import console
from onward.errors import EXIT_FAILED, EXIT_STOPPED, InputError, OnwardError, Stopped, TemporaryError
from onward.ledger import Ledger
from onward.logs import wandb_sender
from onward.logs.entry import LogEntry

_DELIVERED = "wandb/sent.json"
_SENDER_SECONDS = 60.0  # for a sender that is stuck on this machine; it limits the wait for W&B's server itself


@dataclass(frozen=True)
class _TrackedRun:
    folder: Path
    id: str
    name: str
    config: Mapping[str, Any]


class Client(Protocol):
    def replay(self, earlier: Sequence[LogEntry]) -> None: ...

    def send(self, entry: LogEntry) -> None: ...

    def close(self, error: BaseException | None) -> None:
        """`error` is what ends this launch, if anything does."""


def _scalars(entry: LogEntry) -> dict[str, float]:
    """Under the tags that Trainer uses."""
    group = "eval" if entry.is_evaluation else "train"
    values = {key: value for key, value in entry.values.items() if value is not None and key != "step"}
    return {f"{group}/{key.removeprefix('eval_')}": value for key, value in values.items()}


class _TensorBoard:
    """Each launch writes the curve anew from the log, so that steps which were done again never show twice."""

    def __init__(self, run: _TrackedRun) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._ledger, self._suffix = Ledger(run.folder / "tensorboard"), f".onward.{run.id}"
        self._ledger.folder.mkdir(exist_ok=True)
        self._older = sorted(self._ledger.names())
        name = f"events.out.tfevents.{time.time():.6f}{self._suffix}"
        self._ledger.claim(name)
        # Not through TensorBoard's own thread, which picks the file's name itself.
        self._writer = RecordWriter((self._ledger.folder / name).open("wb", buffering=0))
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def replay(self, earlier: Sequence[LogEntry]) -> None:
        """Each at the time when it was first written or, where it never was, at that which its training time gives."""
        times, now = self._older_times(), time.time()
        for entry in earlier:
            self._send_at(entry, times.get(entry.step, now - (earlier[-1].walltime - entry.walltime)))
        self._ledger.remove(*self._older)

    def _older_times(self) -> dict[int, float]:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        paths = [self._ledger.folder / name for name in self._older if name.endswith(self._suffix)]
        events = (event for path in paths if path.is_file() for event in LegacyEventFileLoader(str(path)).Load())
        return {event.step: event.wall_time for event in events if event.HasField("summary")}

    def send(self, entry: LogEntry) -> None:
        self._send_at(entry, time.time())

    def _send_at(self, entry: LogEntry, wall_time: float) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(entry).items()]
        self._write(wall_time=wall_time, step=entry.step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(**fields).SerializeToString())

    def close(self, error: BaseException | None) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Hands the whole log to a process of its own, which sends the rows that W&B lacks."""

    def __init__(self, run: _TrackedRun) -> None:
        record = run.folder / _DELIVERED
        record.parent.mkdir(exist_ok=True)
        if wandb_sender.read_delivered(record, run.id):  # the run's id shows whose it is
            Ledger(record.parent).adopt(record.name)
        Ledger(record.parent).claim(record.name)
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", wandb_sender.__name__],
            # Without the service of a script's own W&B run, whose exit would wait for this one.
            env={name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # out of the terminal's reach
        )
        assert self._sender.stdin and self._sender.stdout
        self._requests, self._replies = self._sender.stdin, self._sender.stdout
        os.set_blocking(self._replies.fileno(), False)
        options = {"id": run.id, "name": run.name, "dir": str(run.folder.absolute()), "config": dict(run.config)}
        self._ask(run=options, record=str(record.absolute()), program=sys.argv[0])

    def replay(self, earlier: Sequence[LogEntry]) -> None:
        for entry in earlier:
            self.send(entry)

    def send(self, entry: LogEntry) -> None:
        self._ask(row=_wandb_row(entry))

    def close(self, error: BaseException | None) -> None:
        with self._requests, self._replies:
            self._ask(exit_code=_exit_code(error))
            if isinstance(error, KeyboardInterrupt):  # the user waits, and the sender ends by itself
                return
            try:
                self._sender.wait(_SENDER_SECONDS)
            finally:
                self._sender.kill()
            self._relay()

    def _ask(self, **request: Any) -> None:
        line = json.dumps(request).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # the sender's reply says why
            while line:
                line = line[self._requests.write(line) :]
        self._relay()

    def _relay(self) -> None:
        code = self._sender.poll()
        for reply in map(json.loads, (self._replies.read() or b"").splitlines()):
            if "failure" in reply:
                raise OnwardError(reply["failure"])
            console.note(reply["note"])
        if code:
            raise OnwardError(f"its process ended with code {code}")


def _wandb_row(entry: LogEntry) -> dict[str, float]:
    return {**_scalars(entry), wandb_sender.STEP: entry.step}


def _exit_code(error: BaseException | None) -> int:
    if error is None:
        return 0
    return EXIT_STOPPED if isinstance(error, Stopped | TemporaryError | KeyboardInterrupt) else EXIT_FAILED


TRACKERS: dict[str, Callable[[_TrackedRun], Client]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Tracker:
    """An observer around one client, which it drops at the first failure."""

    def __init__(self, name: str, run: _TrackedRun) -> None:
        self._name, self._run = name, run
        self._client: Client | None = None

    def begin(self, earlier: Sequence[LogEntry]) -> None:
        with self._guarded():
            self._client = TRACKERS[self._name](self._run)
            self._client.replay(earlier)

    def lacks(self, entry: LogEntry) -> bool:
        """Whether no launch has seen it delivered. Only W&B has a server that may be away."""
        delivered = wandb_sender.read_delivered(self._run.folder / _DELIVERED, self._run.id) or []
        return self._name == "wandb" and delivered < wandb_sender.position(_wandb_row(entry))

    def observe(self, entry: LogEntry) -> None:
        with self._guarded():
            if self._client:
                self._client.send(entry)

    def close(self, error: BaseException | None) -> None:
        with self._guarded():
            if self._client:
                self._client.close(error)
        self._client = None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed", self._name, exc_info=True)
            console.warn(
                f"{self._name} failed ({error}). The run is not affected; the next launch sends what is missing."
            )
            self._client = None


def require_trackers(names: Collection[str]) -> None:
    """Without importing them, which takes seconds."""
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # the latter for a mere folder of that name
            raise InputError(
                f"report_to: {name} needs the package {name}, which is not installed.",
                f'Install it with: pip install {name} (or, in a clone of onward: pip install ".[{name}]")',
            )


def make_trackers(
    names: Collection[str], folder: Path, run_id: str, run_name: str | None, config: Mapping[str, Any]
) -> list[Tracker]:
    require_trackers(names)
    run = _TrackedRun(folder, run_id, run_name or folder.absolute().name, config)
    return [Tracker(name, run) for name in TRACKERS if name in names]


def catch_up(trackers: Sequence[Tracker], entries: Sequence[LogEntry]) -> None:
    """For a launch that finds its run complete: sends what an outage kept from W&B, if anything."""
    for tracker in trackers:
        if entries and tracker.lacks(entries[-1]):
            tracker.begin(entries)
            tracker.close(None)
