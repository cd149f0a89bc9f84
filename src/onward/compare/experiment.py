"""Runs a comparison's trials one after another, and writes what they show. This process never imports torch."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onward import atomic_io, console, signals
from onward.checkpoint.lock import FolderLock
from onward.checkpoint.run_dir import REPORT
from onward.compare.page import write_comparison
from onward.compare.process import call_in_child
from onward.compare.results import MethodResult, read_results, write_metrics
from onward.compare.summary import MethodSummary, sentences_of, summary_of
from onward.compare.trials import Trial
from onward.errors import InputError, OnwardError, Stopped, TemporaryError
from onward.ledger import Ledger
from onward.settings.units import parse_duration


@dataclass
class Comparison:
    stopped_by: str | None = None
    failures: dict[str, str] = field(default_factory=dict)  # causes, by the run's name
    summaries: list[MethodSummary] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.stopped_by:
            return "stopped"
        return "failed" if self.failures else "complete"


def compare(trials: Sequence[Trial], folder: Path, started: float, *, with_cosine: bool) -> Comparison:
    """Each trial is a run that resumes where it stopped, so the comparison has no state of its own."""
    comparison, settings = Comparison(), [trial.settings.model_dump(mode="json") for trial in trials]
    try:
        prepared = call_in_child("prepare", trials=settings, started=started)
    except Stopped as stop:
        return Comparison(stopped_by=stop.reason)
    limit = trials[0].settings.time_limit
    # Starting a trial takes about as long as preparing has, and one that started too late would overrun the limit.
    last_launch = started + parse_duration(limit) - (time.monotonic() - started) if limit else math.inf
    waiting = [place for place, complete in enumerate(prepared["complete"]) if not complete]
    with contextlib.ExitStack() as exits:
        exits.callback(_lock(folder).release)
        for place in waiting:
            if signals.received() or (place != waiting[0] and time.monotonic() > last_launch):
                comparison.stopped_by = signals.received() or "time_limit"
                break
            name = trials[place].folder.name
            console.note(f"\nRun {place + 1} of {len(trials)}: {name}")
            trial = settings[place] | {"micro_batch_tokens": prepared["micro_batch_tokens"]}
            try:
                call_in_child("train", trial=trial, started=started, with_cosine=with_cosine)
            except Stopped as stop:
                comparison.stopped_by = stop.reason
                if stop.reason != "stop_at_step":  # which every method is to reach
                    break
            except (InputError, TemporaryError):  # which say nothing of the method
                raise
            except OnwardError as error:  # such as a divergence, which is a result and leaves the others to run
                console.error(f"{name}: {error}")
                comparison.failures[name] = error.cause
        _publish(comparison, read_results(trials), folder)
    return comparison


def _lock(folder: Path) -> FolderLock:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FolderLock(folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.", "Choose a writable output_dir.") from None


def _publish(comparison: Comparison, results: Sequence[MethodResult], folder: Path) -> None:
    with np.errstate(all="ignore"):  # a diverged method's figures are not finite
        comparison.summaries = list(map(summary_of, results))
        comparison.sentences = sentences_of(results, comparison.failures)
        if results:
            write_metrics(results, folder)
            with atomic_io.writing(folder):
                Ledger(folder).claim(REPORT)
            write_comparison(results, comparison.sentences, folder / REPORT)
