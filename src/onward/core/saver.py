"""Writes a run's checkpoints and logs, and rotates the checkpoints."""

import contextlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from onward import atomic_io, console
from onward.core.cadence import logging_interval
from onward.core.journal import Journal
from onward.core.keeper import Keeper
from onward.core.snapshot import TENSOR_TABLE, RankFiles, tensor_table, write_rank
from onward.core.stream import Stream
from onward.errors import OnwardError
from onward.logs import writers
from onward.logs.entry import LogEntry
from onward.schedules import count_of_steps
from onward.settings.schema import RecordSettings
from onward.store.checkpoints import Checkpoint, list_checkpoints, prune
from onward.store.lock import FolderLost
from onward.store.record import RECORD, RunRecord

LOG_HISTORY = "log.json"

_LOG_PAUSE_SECONDS = 1.0
_LOG_SHARE_OF_TIME = 0.01


class Saver:
    def __init__(self, keeper: Keeper, journal: Journal, options: RecordSettings) -> None:
        self._keeper, self._journal, self._options = keeper, journal, options
        self.summary: dict[str, Any] = {}  # the fields of trainer_state.json that describe the job
        self._greater_is_better = options.best_is_greatest
        self._logs_due = 0.0
        self.has_lost_folder = False
        own = keeper.checkpoint if keeper.checkpoint and keeper.checkpoint.path.parent.parent == keeper.folder else None
        self.newest = own
        self._steps_held: set[int] = keeper.world.first(
            lambda: {c.step for c in list_checkpoints(keeper.folder) if own and c <= own and not c.passes}
        )

    def describe_job(self, stream: Stream, total_steps: int, epoch: float) -> None:
        epoch_steps = math.ceil(stream.order.size / stream.batch_size)
        intervals = {
            "logging_steps": logging_interval(self._options, total_steps),
            "eval_steps": self._options.eval_steps,
            "save_steps": self._options.save_steps,
        }
        self.summary = {
            **{k: epoch_steps if v == "epoch" else count_of_steps(v, total_steps) for k, v in intervals.items()},
            "epoch": epoch,
            "max_steps": total_steps,
            "num_train_epochs": math.ceil(total_steps / epoch_steps),
            "train_batch_size": stream.batch_size,
        }

    def checkpoints_to_expect(self) -> int:
        keep, steps, epochs = self._options.keep_steps, self.summary["max_steps"], self.summary["num_train_epochs"]
        kept: int = epochs if keep == "epoch" else steps // count_of_steps(keep, steps) if keep else 0
        return self._options.save_total_limit + kept

    def best(self, also_step: int | None = None) -> LogEntry | None:
        """The best evaluation of a step that has a checkpoint, or is about to get one."""
        steps = {*self._steps_held, also_step} - {0}
        entries = [entry for entry in self._journal.entries if entry.step in steps]
        return writers.best_entry(entries, self._options.best_metric, self._greater_is_better)

    def save(self, step: int, passes: int, states: Mapping[str, Any], *, keep: bool = False) -> Checkpoint:
        keeper, began = self._keeper, time.perf_counter()
        checkpoint = Checkpoint.at(keeper.folder, step, passes)
        if checkpoint == self.newest:
            # A kill may have cut this checkpoint's prune short. Damaged ones stay until there is a new one.
            self._steps_held = keeper.world.first(
                lambda: self._steps_held if keeper.damaged else self._prune(checkpoint)
            )
            keeper.world.first(self.write_logs)
            return checkpoint

        def begin() -> None:
            with keeper.writing(checkpoint.path) as ledger:
                checkpoint.begin(ledger)

        def write() -> RankFiles:
            with atomic_io.writing(checkpoint.path):
                return write_rank(checkpoint.path, keeper.world.rank, states)

        try:
            keeper.world.first(begin)
            written = keeper.world.each(write)
            keeper.record, self._steps_held = keeper.world.first(lambda: self._commit(checkpoint, written, keep, began))
        except OnwardError:
            if keeper.world.is_first and not checkpoint.committed:
                with contextlib.suppress(OnwardError), keeper.writing() as ledger:
                    checkpoint.remove(ledger)  # gives a full disk its space back
            raise
        self.newest = checkpoint
        return checkpoint

    def _commit(
        self, checkpoint: Checkpoint, written: Sequence[RankFiles], keep: bool, began: float
    ) -> tuple[RunRecord, set[int]]:
        keeper = self._keeper
        best = self.best(None if checkpoint.passes else checkpoint.step)
        record = keeper.record.model_copy(
            update={
                "last_checkpoint": checkpoint.name,
                "best_step": best.step if best else None,
                "kept_steps": sorted({*keeper.record.kept_steps, *([checkpoint.step] if keep else [])}),
            }
        )
        entries = {name: entry for rank in written for name, entry in rank.files.items()}
        shared = {
            TENSOR_TABLE: atomic_io.json_bytes(tensor_table(written)),
            LOG_HISTORY: json.dumps(self._journal.history()).encode(),  # indenting is ten times slower
            RECORD: record.to_bytes(),
        }
        with keeper.writing(checkpoint.path):
            for name, content in shared.items():
                entries[name] = atomic_io.write_file(checkpoint.path / name, [content])
            checkpoint.commit(entries, keeper.world.size)
        keeper.record = record
        self._steps_held = self._prune(checkpoint)
        record.save_seconds = round(time.perf_counter() - began, 3)
        self.write_logs()
        return record, self._steps_held

    def _prune(self, newest: Checkpoint) -> set[int]:
        """Returns the steps that still have a checkpoint at their end."""
        keeper, limit = self._keeper, self._options.save_total_limit
        protected = {keeper.record.best_step, *keeper.record.kept_steps}
        damaged, keeper.damaged = keeper.damaged - {newest}, set()
        with keeper.writing() as ledger:
            try:
                prune(ledger, newest, limit, lambda held: not held.passes and held.step in protected, damaged)
            except OSError as error:
                keeper.damaged = damaged
                console.warn(f"An old checkpoint was not removed ({error}). The next save tries again.")
        return {held.step for held in list_checkpoints(keeper.folder) if not held.passes}

    def write_logs(self) -> None:
        keeper, entries, began = self._keeper, self._journal.entries, time.perf_counter()
        summary = {
            **self.summary,
            "global_step": keeper.record.step,
            "num_input_tokens_seen": self._journal.totals.get("total_tokens", 0),
        }
        if best := self.best():
            keeper.record.best_step = summary["best_global_step"] = best.step
            summary["best_metric"] = best.values[self._options.best_metric]
            summary["best_model_checkpoint"] = str(Checkpoint.at(keeper.folder, best.step).path)
        with keeper.writing():
            atomic_io.replace_file(keeper.folder / writers.TRAINER_STATE, writers.trainer_state(entries, summary))
            atomic_io.replace_file(keeper.folder / writers.TRAINING_LOG, writers.training_log(entries))
        keeper.write_record()
        ended = time.perf_counter()
        self._logs_due = ended + max(_LOG_PAUSE_SECONDS, (ended - began) / _LOG_SHARE_OF_TIME)

    def refresh_logs(self, *, now: bool = False) -> None:
        """Keep the logs nearly current between saves. Their failure is no reason to lose the work since the last."""
        if self._keeper.world.is_first and (now or time.perf_counter() >= self._logs_due):
            try:
                self.write_logs()
            except FolderLost:
                self.has_lost_folder = True
            except OnwardError as error:
                console.warn(error.cause)
                self._logs_due = time.perf_counter() + 60
