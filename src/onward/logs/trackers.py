"""TensorBoard and Weights & Biases, with one curve across restarts. Their failures never stop training."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from onward import console
from onward.errors import import_extra
from onward.logs.entry import LogEntry


class Client(Protocol):
    def holds(self, entry: LogEntry) -> bool: ...

    def send(self, entry: LogEntry) -> None: ...

    def close(self) -> None: ...


def _scalars(entry: LogEntry) -> dict[str, float]:
    """Under the tags that Trainer uses."""
    group = "eval" if entry.is_evaluation else "train"
    values = {key: value for key, value in entry.values.items() if value is not None and key != "step"}
    return {f"{group}/{key.removeprefix('eval_')}": value for key, value in values.items()}


class _TensorBoard:
    """Each start writes the curve anew from the log, so that steps which were done again never show twice."""

    def __init__(self, folder: Path, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for old in (folder / "tensorboard").glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)

    def holds(self, entry: LogEntry) -> bool:
        return False

    def send(self, entry: LogEntry) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(entry).items()]
        self._writer.add_event(Event(wall_time=time.time(), step=entry.step, summary=Summary(value=values)))

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """W&B cannot take a row back, so steps that are done again after a kill are not sent a second time."""

    def __init__(self, folder: Path, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._run_id, self._sent_file = run_id, folder / "wandb" / "sent.json"
        self._sent_file.parent.mkdir(exist_ok=True)
        self._sent = [-1, 0]
        with contextlib.suppress(OSError, ValueError, KeyError):
            self._sent = json.loads(self._sent_file.read_text())[run_id]
        self._run = wandb.init(
            id=run_id, name=name, dir=folder, config=dict(config), resume="allow", reinit="create_new"
        )
        self._run.define_metric("*", step_metric="train/global_step")

    def holds(self, entry: LogEntry) -> bool:
        return [entry.step, entry.is_evaluation] <= self._sent

    def send(self, entry: LogEntry) -> None:
        self._run.log({**_scalars(entry), "train/global_step": entry.step})
        self._sent = [entry.step, entry.is_evaluation]
        partial = self._sent_file.with_suffix(".partial")
        partial.write_text(json.dumps({self._run_id: self._sent}))
        partial.replace(self._sent_file)

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[[Path, str, str, Mapping[str, Any]], Client]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
}


class Tracker:
    """An observer around one client, which it drops at the first failure."""

    def __init__(self, name: str, connect: Callable[[], Client]) -> None:
        self._name, self._connect = name, connect
        self._client: Client | None = None

    def begin(self, earlier: Sequence[LogEntry]) -> None:
        with self._guarded():
            self._client = self._connect()
        for entry in earlier:
            self.observe(entry)

    def observe(self, entry: LogEntry) -> None:
        with self._guarded():
            if self._client and not self._client.holds(entry):
                self._client.send(entry)

    def close(self) -> None:
        with self._guarded():
            if self._client:
                self._client.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed", self._name, exc_info=True)
            console.warn(f"{self._name} failed ({error}). Training goes on; the next start sends what is missing.")
            self._client = None


def make_trackers(
    names: Collection[str], folder: Path, run_id: str, run_name: str | None, config: Mapping[str, Any]
) -> list[Tracker]:
    def tracker(name: str) -> Tracker:
        import_extra(name, name, f"report_to: {name}")
        return Tracker(name, lambda: TRACKERS[name](folder, run_id, run_name or folder.absolute().name, config))

    return [tracker(name) for name in TRACKERS if name in names]
