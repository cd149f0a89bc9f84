"""Gathers logged values into entries."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from onward.distributed.world import World
from onward.engine.metrics import Mean, Metric, StoredMetric, accumulate, as_numbers, is_source_total, value_of
from onward.errors import InputError
from onward.logs.entry import LogEntry

SPARED = "spared by prefixes"  # shown as `computed_tokens`, which is then right for a run that began without it too
# Summed over ranks and over the run.
_COUNTS = {"tokens": "total_tokens", "supervised_tokens": "supervised_tokens", SPARED: SPARED}
_EVENTS = ("skipped_steps", "loss_scale_backoffs")  # the same on every rank; summed over an entry's steps
_LATEST = ("learning_rate", "grad_norm", "loss_scale")
# Any other value is averaged over the targets.
_RESERVED = ("step", "epoch", "total_tokens")
OWN_NAMES = (*_COUNTS, *_EVENTS, *_LATEST, *_RESERVED, "loss", "tokens_per_second_per_gpu", "computed_tokens")


class _Weighted(NamedTuple):
    """Multiplied out only once it is read, in double precision."""

    mean: Any
    weight: float


class MetricsLogger:
    """Its state is the open window, the same on every rank. Clock readings are kept apart from it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.entries: list[LogEntry] = []
        self.totals: dict[str, int] = {}
        self._window: dict[str, StoredMetric] = {}
        self._step: dict[str, StoredMetric] = {}
        self._unread: list[tuple[str, Any]] = []  # may hold device values: reading one waits for the device
        self._evaluation: dict[str, Any] = {}
        self.open_at = ""  # for a step that has updated but is not logged yet: what is still to be done for it
        self.walltime = self._gputime = self._gputime_at_entry = 0.0
        self._running_since: float | None = None

    def state_dict(self) -> dict[str, Any]:
        state = {"totals": self.totals, "window": self._window, "step": self._step, "evaluation": self.open_evaluation}
        return {**state, "open_at": self.open_at} if self.open_at else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self._window, self._step = state["totals"], state["window"], state["step"]
        self._evaluation, self.open_at = state["evaluation"], state.get("open_at", "")

    @property
    def open_evaluation(self) -> dict[str, float | None]:
        """This rank's figures for the next evaluation entry."""
        return {key: _number(value) for key, value in self._evaluation.items()}

    def clock_readings(self) -> dict[str, float]:
        return {"walltime": self.walltime, "gputime": self._gputime, "gputime_at_entry": self._gputime_at_entry}

    def load_history(self, history: Mapping[str, Any]) -> None:
        self.entries = stored_entries(history)
        self._set_clock(history)

    def _set_clock(self, readings: Mapping[str, Any]) -> None:
        self.walltime, self._gputime = readings["walltime"], readings["gputime"]
        self._gputime_at_entry = readings["gputime_at_entry"]

    def add(self, values: Mapping[str, Any], targets: float) -> None:
        """Plain numbers of a micro-batch that has that many targets."""
        for key, value in values.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.detach().clone()
            elif key in _RESERVED or isinstance(value, str | torch.Tensor) or not _is_number(value):
                cause = "is written by onward" if key in _RESERVED else "is not a single number"
                raise InputError(f"run.log cannot take {key}: it {cause}.", "Log numbers, under names of your own.")
            if key.startswith("eval_"):
                self._evaluation[key] = value
            elif key in _EVENTS or key in _LATEST:
                self._unread.append((key, value))
            elif targets and value is not None:
                self._unread.append((key, Mean(value, 1) if _total_of(key) else _Weighted(value, targets)))

    def add_evaluation(self, figures: Mapping[str, float | None]) -> None:
        """Under any names, unlike `add`."""
        self._evaluation.update(figures)

    def add_metrics(self, metrics: Mapping[str, Metric]) -> None:
        self._unread += metrics.items()

    def collect(self) -> None:
        """Read what was logged on all ranks. The order of the sums does not depend on when this is called."""
        ranks = self._world.gather([(key, _read(value)) for key, value in self._unread])
        self._unread = []
        for rank, logged in enumerate(ranks):
            for key, value in logged:
                if key in _EVENTS or key in _LATEST:
                    self._step[key] = [value, 1]
                else:
                    # One sum for each rank, since the ranks' terms interleave differently around a save.
                    accumulate(self._step, f"{key}\t{rank}", value)

    def abandon_step(self, clock_readings: Mapping[str, float] | None = None) -> None:
        """With the clock as it was at the step's start, if its time is not to count either."""
        self._step, self._unread = {}, []
        if clock_readings:
            self._set_clock(clock_readings)

    def close_step(self) -> None:
        self._add_step_to(self._window, self.totals)
        self._step = {}

    def step_values(self) -> dict[str, Any]:
        """What an entry for the present step alone would hold, without the readings. All ranks must ask together."""
        self.collect()
        window, totals = dict[str, StoredMetric](), dict(self.totals)
        self._add_step_to(window, totals)
        return _values_of(window, totals)

    def _add_step_to(self, window: dict[str, StoredMetric], totals: dict[str, int]) -> None:
        for tagged, (total, weight) in sorted(self._step.items()):
            key = tagged.partition("\t")[0]
            if key in _LATEST:
                window[key] = [total, weight]
            else:
                accumulate(window, key, [total, weight])
            if name := _total_of(key):
                totals[name] = totals.get(name, 0) + int(total)

    def training_entry(self, step: int, epoch: float, readings: Mapping[str, float]) -> LogEntry | None:
        """Closes the window. There is no entry if only the learning rate went into it."""
        window, self._window = dict(sorted(self._window.items())), {}
        if not set(window) - {"learning_rate"}:
            return None
        values: dict[str, Any] = {"step": step, "epoch": epoch, **_values_of(window, self.totals)}
        if "tokens" in window:
            seconds = max(self._gputime - self._gputime_at_entry, 1e-9)
            values["tokens_per_second_per_gpu"] = round(window["tokens"][0] / seconds, 2)
        self._gputime_at_entry = self._gputime
        return self._append({**values, **readings})

    def evaluation_entry(self, step: int, epoch: float, *, together: bool = True) -> LogEntry | None:
        """The first rank's figures count, and join those of this step. `together`: all ranks make this call."""
        values = self._world.gather(self.open_evaluation)[0] if together else self.open_evaluation
        self._evaluation = {}
        if not values:
            return None
        if self.entries and self.entries[-1].is_evaluation and self.entries[-1].step == step:
            values = {**self.entries.pop().values, **values}
        return self._append({"step": step, "epoch": epoch, **values})

    def _append(self, values: dict[str, Any]) -> LogEntry:
        self.entries.append(_entry(values, self.walltime, self._gputime))
        return self.entries[-1]

    def start_timing(self) -> None:
        self._running_since = time.perf_counter()

    def stop_timing(self) -> None:
        if self._running_since is not None:
            seconds, self._running_since = time.perf_counter() - self._running_since, None
            self.walltime += seconds
            self._gputime += seconds * self._world.size

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        was_running = self._running_since is not None
        self.stop_timing()
        try:
            yield
        finally:
            if was_running:
                self.start_timing()


def _total_of(key: str) -> str | None:
    """For a count, the name of its total."""
    return key if is_source_total(key) else _COUNTS.get(key)


def _values_of(window: Mapping[str, StoredMetric], totals: Mapping[str, int]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, (total, weight) in window.items():
        if key in _EVENTS:
            values[key] = int(total)
        elif key in _LATEST:
            values[key] = total
        elif not _total_of(key):
            values[key] = value_of([total, weight])
    values |= dict(sorted(totals.items()))
    if SPARED in values:
        values["computed_tokens"] = values["total_tokens"] - values.pop(SPARED)
    return values


def stored_entries(history: Mapping[str, Any]) -> list[LogEntry]:
    return [_entry(**entry) for entry in history["entries"]]


def _entry(values: dict[str, Any], walltime: float, gputime: float) -> LogEntry:
    return LogEntry(MappingProxyType(values), walltime, gputime)


def _is_number(value: Any) -> bool:
    return value is None or (hasattr(value, "__float__") and getattr(value, "size", 1) == 1)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _read(value: Any) -> Any:
    if isinstance(value, _Weighted):
        return [float(value.mean) * value.weight, value.weight]
    return as_numbers(value) if isinstance(value, Metric) else _number(value)
