"""What happens between two passes, for onward's trainer and for one's own loop alike."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import torch

from onward import console, signals
from onward.core import randomness
from onward.core.cadence import Boundary, Timer, logging_interval
from onward.core.environment import describe_environment, memory_readings
from onward.core.journal import Journal
from onward.core.keeper import Keeper
from onward.core.registry import CLOCK, GRADIENTS, LOG, RANDOM, STREAM, Registry
from onward.core.rehearsal import Rehearsal
from onward.core.restorer import Restorer
from onward.core.saver import LOG_HISTORY, Saver
from onward.core.seeds import derive_seed
from onward.core.snapshot import Snapshot
from onward.core.stream import Clock, Cursor, LoadedPass, MicroBatch, Stream
from onward.errors import InputError, Stopped
from onward.logs.entry import LogEntry
from onward.settings.schema import RecordSettings
from onward.store.folder import warn_if_short_of_space

_STOP_REASONS = ("", "a request", "time_limit", "stop_at_step", *(number.name for number in signals.STOP_SIGNALS))


class Observer(Protocol):
    """Receives frozen entries on the first rank, and may ask for a save or a stop."""

    def begin(self, earlier: Sequence[LogEntry]) -> None: ...

    def observe(self, entry: LogEntry) -> Literal["save", "stop"] | None: ...

    def close(self) -> None: ...


class Loop:
    def __init__(
        self, keeper: Keeper, options: RecordSettings, seed: int, started: float, rehearsal: Rehearsal | None = None
    ) -> None:
        keeper.require_state()
        self.keeper, self.world, self.options = keeper, keeper.world, options
        self.clock, self.cursor, self.journal = Clock(), Cursor(), Journal(self.world)
        self.registry = Registry(self.world)
        self.observers: list[Observer] = []
        self.afresh: set[str] = set()  # names whose stored state no longer applies
        self.doubts: list[str] = []  # why identical bits cannot be promised at all
        self.redoes_step = False  # an accepted change has outdated the checkpoint's half-done step
        self._seed, self._rehearsal = seed, rehearsal
        self._timer, self._saver = Timer(options, started), Saver(keeper, self.journal, options)
        self._restorer: Restorer | None = None
        if keeper.checkpoint:
            snapshot, omitted = Snapshot(keeper.checkpoint, self.world.rank), rehearsal.omit if rehearsal else ()
            self._restorer = Restorer(snapshot, self.registry, options.allow_changes, omitted)
        self._stream: Stream | None = None
        self._current: LoadedPass | None = None
        self._total_steps = 0
        self._stop_reason, self._save_requested = "", False
        self._first_randomness: dict[str, Any] | None = None
        self._has_worked = False
        self.track({CLOCK: self.clock, STREAM: self.cursor, LOG: self.journal})
        self.registry.add({RANDOM: randomness.RandomState()})
        if keeper.checkpoint:
            self.journal.load_history(keeper.checkpoint.read_json(LOG_HISTORY))

    def track(self, objects: Mapping[str, Any]) -> None:
        if self._stream is not None:
            raise InputError("run.track was called after run.batches had begun.", "Track everything before the loop.")
        names = self.registry.add(objects)
        if self._restorer:
            self._restorer.restore_tracked([name for name in names if name not in self.afresh], objects)

    def begin(self, stream: Stream, total_steps: int) -> None:
        """Restore the rest of the state, and record this start."""
        if self._stream is not None:
            raise InputError("run.batches was called twice.", "Call it once, with the whole length as steps or epochs.")
        self._stream = self._rehearsal.stream(stream) if self._rehearsal else stream
        self._total_steps = total_steps
        randomness.seed_all(derive_seed(self._seed, "passes", self.world.rank, self.clock.step))
        if self._restorer:
            self._finish_restoring(self._restorer)
        self._restorer, self._first_randomness = None, randomness.capture()
        environment = describe_environment(self.registry.device, self.world.size)
        if self.registry.device.type == "mps":
            self.doubts.append("MPS is not deterministic")
        self.keeper.begin(self.clock.step, total_steps, environment, self.doubts)
        self._saver.describe_job(stream, total_steps, self.epoch)
        self._saver.refresh_logs(now=True)
        size = self.registry.expected_bytes()
        measured = self.keeper.record.save_seconds or size / self.keeper.bytes_per_second
        self._timer.save_seconds = measured * (1 + self.registry.pending_bytes() / max(size, 1))
        if self.world.is_first:
            warn_if_short_of_space(self.keeper.folder, size, self._saver.checkpoints_to_expect())
            with randomness.preserved():
                for observer in self.observers:
                    observer.begin(tuple(self.journal.entries))
        self.keeper.is_hurried = bool(self._rehearsal and self._rehearsal.trace)
        self._timer.restart()

    def _finish_restoring(self, restorer: Restorer) -> None:
        restorer.refuse_untracked(self.afresh)
        self.redoes_step = bool(self.cursor.done) and self.keeper.changes_the_step
        if self.redoes_step:
            console.note(f"Step {self.clock.step + 1} was half done; it starts again under the changed settings.")
            self.cursor.done = []  # the clock's passes count on, so that later checkpoints sort after this one
            self.journal.abandon_step()
        else:
            restorer.restore(GRADIENTS)
        if self.world.rank < restorer.snapshot.ranks and "seed" not in self.keeper.changes:
            restorer.restore(RANDOM)

    def passes(self, check: Callable[[], None] = lambda: None) -> Generator[MicroBatch, None, None]:
        """Saves and stops happen when the caller asks for the next pass, where the state is whole.

        `check` is called once a step is logged and before it is saved, and may end the run by raising.
        """
        assert self._stream is not None
        steps = 0 if self._ended_early else self._total_steps - self.clock.step
        if self._first_randomness:  # whatever ran since `begin` runs at every start, and must not shift the draws
            randomness.restore(self._first_randomness)
            self._first_randomness = None
        if self._rehearsal:
            self._rehearsal.before_first_pass(self.clock, self.registry, self._total_steps, self._seed, self.world)
        if steps <= 0:
            check()
        self._settle(at_boundary=False)
        with contextlib.closing(self._stream.passes(self.cursor, steps, self.world)) as loaded_passes:
            self.journal.start_timing()
            for loaded in loaded_passes:
                micro = self._micro_batch(loaded)
                self._current = loaded
                yield micro
                self._current, self._has_worked = None, True
                self.journal.stop_timing()
                self._count(loaded)
                if micro.last:
                    check()
                if self._rehearsal and self._rehearsal.after_pass(self.clock, micro, self.registry):
                    self._stop_reason = "a request"
                self._settle(at_boundary=micro.last)
                if self._ended_early:
                    break
                self.journal.start_timing()
        self.journal.stop_timing()
        self.save()
        self.keeper.reached_end = True

    @property
    def _ended_early(self) -> bool:
        return self.clock.finished and not self.clock.passes

    @property
    def is_in_closing_pass(self) -> bool:
        """Whether the caller holds the pass after which `finish` ends the run."""
        return self.clock.finished and self._current is not None and self._current.plan.last

    def _micro_batch(self, loaded: LoadedPass) -> MicroBatch:
        epochs, indices = zip(*loaded.plan.draws, strict=True)
        weight = loaded.targets / self.cursor.targets if loaded.targets else 0.0
        step, first = self.clock.step + 1, not self.cursor.done
        return MicroBatch(loaded.batch, weight, loaded.plan.last, step, epochs[0], indices, first)

    @property
    def epoch(self) -> float:
        return self.cursor.position / self._stream.order.size if self._stream else 0.0

    def boundary(self) -> Boundary:
        """The end of the step in progress or, between steps, of the last one."""
        assert self._stream is not None
        order = self._stream.order
        if self._current:
            step, start, end = self.clock.step + 1, self._current.plan.step_start, self._current.plan.step_end
        else:
            step, end = self.clock.step, self.cursor.position
            start = end - (self._stream.batch_size if order.full_steps else 1)
        return Boundary(step, self._total_steps, ends_epoch=end // order.size > start // order.size)

    def _count(self, loaded: LoadedPass) -> None:
        self.clock.passes += 1
        self.cursor.done += loaded.plan.places
        if not loaded.plan.last:
            return
        self.clock.step, self.clock.passes = self.clock.step + 1, 0
        self.cursor.position, self.cursor.done, self.cursor.targets = loaded.plan.step_end, [], 0.0
        self.keeper.record.step, self._saver.summary["epoch"] = self.clock.step, self.epoch
        self.clock.finished = bool(self.world.most(self.clock.finished)[0])
        self.journal.collect()
        skipped = self.journal.step_was_skipped
        self.journal.close_step()
        boundary, is_last = self.boundary(), self.clock.finished or self.clock.step == self._total_steps
        if is_last or skipped or boundary.is_due(logging_interval(self.options, self._total_steps)):
            readings = memory_readings(self.registry.device)
            self._publish(self.journal.training_entry(self.clock.step, self.epoch, readings))
        self._publish(self.journal.evaluation_entry(self.clock.step, self.epoch))
        # After a step that was not finite, a save might rotate the last good checkpoint away.
        due = self._timer.save_is_due or boundary.is_due(self.options.save_steps)
        self._save_requested |= (due and not skipped) or boundary.is_due(self.options.keep_steps)
        if self.clock.step == 1:
            with randomness.preserved(host_only=True):
                self.registry.check_storable()
        if self.clock.step == self.options.stop_at_step and not is_last:
            self._stop_reason = "stop_at_step"

    def _publish(self, entry: LogEntry | None) -> None:
        if entry is None:
            return
        self._save_requested |= entry.is_evaluation and self._saver.best(entry.step) is entry
        if self.world.is_first and self.observers:
            with randomness.preserved():
                requests = {observer.observe(entry) for observer in self.observers}
            self._save_requested |= "save" in requests
            self._stop_reason = self._stop_reason or ("a request" if "stop" in requests else "")
        self._saver.refresh_logs()
        self._save_requested |= self._saver.has_lost_folder  # the save then ends the run on all ranks

    def should_stop(self) -> bool:
        """Agreed over the ranks, so all must ask together."""
        reason = signals.received() or self._stop_reason
        # A start always gets some work done, or a job with too short a limit would be requeued for ever.
        if self._timer.is_running_out() and self._has_worked and not reason:
            reason = "time_limit"
        stop, save = self.world.most(_STOP_REASONS.index(reason), self._save_requested)
        self._stop_reason, self._save_requested = _STOP_REASONS[stop], bool(save)
        return bool(stop)

    def _settle(self, *, at_boundary: bool) -> None:
        if self.should_stop():
            checkpoint = self.save()
            console.note(f"Stopped by {self._stop_reason}, and saved {checkpoint}. Run the same command to carry on.")
            raise Stopped(self._stop_reason)
        if self._save_requested and at_boundary:
            self.save()

    def save(self) -> str:
        began = time.perf_counter()
        self.journal.collect()
        keep = self.clock.step > 0 and not self.clock.passes and self.boundary().is_due(self.options.keep_steps)
        with randomness.preserved(host_only=True), self.journal.untimed():
            checkpoint = self._saver.save(self.clock.step, self.clock.passes, self.registry.states(), keep=keep)
        self._save_requested = False
        self._timer.save_seconds = max(self._timer.save_seconds, time.perf_counter() - began)
        self._timer.restart()
        return str(checkpoint.path)

    def log(self, values: Mapping[str, Any]) -> None:
        if self._current:
            self.journal.add(values, self._current.targets)
            return
        if outside := [key for key in values if not key.startswith("eval_")]:
            raise InputError(
                f"run.log({outside[0]}=...) was called outside the loop, where there is no step for it.",
                "Log it within the loop; only names that begin with eval_ can be logged before or after.",
            )
        if self._stream is None and (self.clock.step or self.clock.passes):
            return  # the evaluation before the loop is that of step 0, which the log has from the first start
        self.journal.add(values, 0)
        entry = self.journal.evaluation_entry(self.clock.step, self.epoch, together=False)
        if self._stream is not None:
            self._publish(entry)
            self._save_requested = False  # only the loop saves, and this step has had its turn

    def finish(self) -> None:
        self.clock.finished = True

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        modes = {
            module: module.training for root in self.registry.of_kind(torch.nn.Module) for module in root.modules()
        }
        try:
            with randomness.preserved(), self.journal.untimed():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def close(self) -> None:
        if self._stream is not None:
            self._saver.refresh_logs(now=True)
            for observer in self.observers if self.world.is_first else ():
                observer.close()
