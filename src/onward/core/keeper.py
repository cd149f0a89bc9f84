"""One start's hold on a run's folder: where to carry on from, under which promise, and the record of it."""

import contextlib
import os
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from onward import console
from onward.core.environment import typed_command
from onward.core.places import branch_point, check_shared, newest_whole
from onward.core.world import World
from onward.errors import InputError, OnwardError, Stopped
from onward.ledger import Ledger
from onward.settings.schema import keys_tagged
from onward.store import changes
from onward.store.checkpoints import Checkpoint, list_folders
from onward.store.folder import HeldFolder
from onward.store.migration import unexpanded_folder
from onward.store.record import Change, RunRecord, Start, Status, now, read_record


class Keeper:
    """Every rank has one. The first alone locks the folder and writes what all ranks share."""

    def __init__(self, folder: Path, world: World, *, may_hold_other_files: bool = False) -> None:
        if earlier := unexpanded_folder(folder):
            console.note(f"The run is in {earlier}, where it began. Move it to {folder} while it is stopped.")
        self.folder, self.world = earlier or folder, world
        self._may_hold_other_files = may_hold_other_files
        self._held: HeldFolder | None = None
        self._start: Start | None = None
        self._replaced: RunRecord | None = None
        self._run_ids: set[str] = set()  # of the records that were found in the folder
        self.checkpoint: Checkpoint | None = None  # the verified one to carry on from
        self.damaged: set[Checkpoint] = set()  # passed over, and removed once a new one is whole
        self.previous: RunRecord | None = None  # run.json as this start found it
        self.stored: RunRecord | None = None  # what this start has to agree with
        self.changes: dict[str, Change] = {}
        self.corrections: list[str] = []
        self.record = RunRecord(id=secrets.token_hex(8))
        self.is_branching = False
        self.reached_end = False
        self.is_hurried = False  # the user is waiting for the process to end, so skip what can be skipped
        self.bytes_per_second = 0.0
        self.last_act: Callable[[], None] | None = None  # done once the ending is recorded, with the lock still held

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    @property
    def changes_the_step(self) -> bool:
        """Whether an accepted change reaches past the update, to the examples or the gradient of a step."""
        return bool(self.corrections or set(self.changes) - keys_tagged("update"))

    def __enter__(self) -> "Keeper":
        try:
            self.bytes_per_second = self.world.first(self._take_folder)
            check_shared(self.folder, self.world)
            self._find_place()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt) and self.has_begun:
            self.is_hurried, last = True, self.record.last_checkpoint
            console.note("Left without a save. " + (f"The checkpoint {last} stands." if last else "There is none yet."))
        try:
            if self._start is not None and self.world.is_first:
                self.record.status, self._start.outcome = self._outcome(error)
                self._start.ended, self._start.to_step = now(), self.record.step
                # On a full disk, the error that ended the run says more than this one would.
                with contextlib.suppress(OnwardError) if error else contextlib.nullcontext():
                    self.write_record()
            if self._start is not None and self.world.is_first and self.last_act:
                self.last_act()
        finally:
            self._release()

    def _outcome(self, error: BaseException | None) -> tuple[Status, str]:
        if isinstance(error, Stopped):
            return "stopped", f"stopped: {error.reason}"
        if isinstance(error, KeyboardInterrupt):
            return "stopped", "interrupted without a save"
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return ("complete", "complete") if self.reached_end else ("stopped", "left the loop without a save")
        return "failed", f"failed: {error.cause if isinstance(error, OnwardError) else repr(error)}"

    def _take_folder(self) -> float:
        self._held = HeldFolder(self.folder, may_hold_other_files=self._may_hold_other_files)
        return self._held.bytes_per_second

    def _release(self) -> None:
        if self._held:
            self._held.release()

    def _find_place(self) -> None:
        previous, folders = self.world.first(lambda: (read_record(self.folder), list_folders(self.folder)))
        self.previous = previous
        self.checkpoint, self.damaged = newest_whole(folders, self.world)
        self.stored = read_record(self.checkpoint.path) if self.checkpoint else None
        if self.checkpoint is None and (self.damaged or (previous and previous.last_checkpoint)):
            self.stored = previous or RunRecord(id=self.record.id, last_checkpoint=folders[-1].name)
        self._run_ids = {record.id for record in (previous, self.stored) if record}
        if self.stored:
            self.record = (previous or self.stored).model_copy(deep=True)
            # A kill right after a commit leaves run.json one checkpoint behind, and damage leaves it ahead.
            for field in ("last_checkpoint", "best_step", "kept_steps"):
                setattr(self.record, field, getattr(self.stored, field))
        elif previous:
            console.note(f"The earlier start in {self.folder} ended before its first checkpoint; starting from step 0.")
            self.record = RunRecord(id=previous.id, starts=previous.starts)

    def branch_from(self, path: Path) -> None:
        """Take the state of another run's checkpoint, or of its newest one, for a run that has none of its own."""
        self.checkpoint = branch_point(path, self.folder, self.world)
        self.stored, self.is_branching = read_record(self.checkpoint.path), True

    def start_over(self) -> None:
        """Forget the run that is here. Its files go only at `begin`, once nothing can refuse the new one."""
        self._replaced = self.record
        self.checkpoint = self.stored = self.previous = None
        self.record = RunRecord(id=secrets.token_hex(8))

    def admit(self, found: Mapping[str, Change], allowed: Collection[str], other_way: str) -> None:
        """Refuse differences from the stored run, but for those allowed."""
        if set(found) - set(allowed):
            raise changes.refusal(
                found, allowed, str(self.checkpoint.path if self.checkpoint else self.folder), other_way
            )
        for key, change in found.items():
            console.note(f"Accepted by allow_changes: {changes.describe(key, change)}.")
        self.changes.update(found)

    def require_state(self) -> None:
        if self.stored and not self.checkpoint:
            raise InputError(
                f"{self.folder} had reached {self.stored.last_checkpoint}, but no whole checkpoint is left.",
                "Restore one from a copy. To start from step 0, remove the folder or choose another output_dir.",
            )

    def begin(self, step: int, total_steps: int, environment: dict[str, Any], doubts: Collection[str] = ()) -> None:
        """Record this start. `doubts` are reasons why not even the same machine would give identical bits."""
        reasons, environment = [*doubts, *self.corrections], _over_ranks(self.world.gather(environment))
        if self.stored and self.stored.starts:
            moved = changes.differences(self.stored.starts[-1].environment, environment)
            moved |= changes.differences(self.stored.plan.get("rounding", {}), self.record.plan.get("rounding", {}))
            reasons += [changes.describe(key, change) for key, change in moved.items()]
        if self.checkpoint:
            within = f", and {self.checkpoint.passes} passes into the next" if self.checkpoint.passes else ""
            promise = "" if reasons or self.changes else ", bit for bit"
            console.note(f"Carrying on from step {step} of {total_steps}{within}{promise} ({self.checkpoint.path}).")
        if reasons:
            examples = "the corrected examples" if self.corrections else "the same examples in the same order"
            console.note(
                f"The weaker promise holds: {examples} from the same state, "
                f"but not identical bits ({'; '.join(reasons)})."
            )
        self._start = Start(
            started=now(),
            from_step=step,
            promise="weaker" if reasons else "exact",
            weaker_because=reasons,
            changes=self.changes,
            corrections=self.corrections,
            environment=environment,
            command=typed_command(),
            working_directory=os.getcwd(),
        )
        self.record.status, self.record.step, self.record.total_steps = "running", step, total_steps
        self.record.starts.append(self._start)
        self.world.first(self._first_write)

    def _first_write(self) -> None:
        assert self._held is not None
        self._held.adopt(self._run_ids)
        if self._replaced:
            console.note(f"Replacing the run of other settings in {self.folder}.")
            self._held.clear(self._replaced.final)
        self.write_record()

    @contextlib.contextmanager
    def writing(self, what: Path | None = None) -> Iterator[Ledger]:
        """For the first rank's changes to the folder."""
        assert self._held is not None
        with self._held.writing(what) as ledger:
            yield ledger

    def write_record(self) -> None:
        with self.writing():
            self.record.write(self.folder)


def _over_ranks(environments: list[dict[str, Any]]) -> dict[str, Any]:
    """One value for each key, or a list by rank where they differ: any machine may be another after a preemption."""
    merged = {}
    for key in {key: None for environment in environments for key in environment}:
        values = [environment.get(key) for environment in environments]
        merged[key] = values[0] if values.count(values[0]) == len(values) else values
    return merged
