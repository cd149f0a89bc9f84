"""One launch of a run, from its first step to its end. It is the only writer of the run's record."""

import contextlib
import os
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from onward import console
from onward.checkpoint import changes
from onward.checkpoint.run_record import Change, LaunchRecord, Origins, RunRecord, Status, now
from onward.engine.directory import RunDirectory
from onward.engine.environment import typed_command
from onward.engine.resume import ResumePoint
from onward.errors import OnwardError, Stopped, is_clean_exit


@dataclass(frozen=True)
class JobDescription:
    """What the record says of the job. The fields are those of `RunRecord`."""

    settings: dict[str, Any]
    fingerprints: dict[str, Any]
    plan: dict[str, Any] = field(default_factory=dict)
    origins: Origins | None = None


class Launch:
    """Every rank keeps the record alike, and the first writes it."""

    def __init__(self, directory: RunDirectory, point: ResumePoint) -> None:
        self._directory, self._point = directory, point
        self._record = directory.world.on_rank0(lambda: _continued_record(point))

    @property
    def record(self) -> RunRecord:
        """Do not change it: call `update`."""
        return self._record

    def update(self, **fields: Any) -> None:
        self._record = self._record.model_copy(update=fields)

    def write(self) -> None:
        with self._directory.held.writing():
            self._record.write(self._directory.path)

    def begin(
        self, job: JobDescription, step: int, total_steps: int, environment: dict[str, Any], doubts: Collection[str]
    ) -> None:
        """`doubts` are reasons why not even the same machine would give identical bits."""
        point, environment = self._point, _over_ranks(self._directory.world.gather(environment))
        reasons = [*doubts, *point.corrections]
        if point.stored and point.stored.starts:
            moved = _environment_changes(point.stored.starts[-1].environment, environment)
            moved |= changes.differences(point.stored.plan.get("rounding", {}), job.plan.get("rounding", {}))
            moved.pop("offload_activations", None)  # the one choice of a plan that only copies
            reasons += [changes.describe(key, change) for key, change in moved.items()]
        _announce(point, step, total_steps, reasons)
        launch = LaunchRecord(
            started=now(),
            from_step=step,
            promise="weaker" if reasons else "exact",
            weaker_because=reasons,
            changes=dict(point.changes),
            corrections=list(point.corrections),
            environment=environment,
            command=typed_command(),
            working_directory=os.getcwd(),
        )
        starts = [*self._record.starts, launch]
        self.update(**vars(job), status="running", step=step, total_steps=total_steps, starts=starts)
        self._directory.world.on_rank0(self._take_over)

    def _take_over(self) -> None:
        held, replaced = self._directory.held, self._point.replaced
        held.adopt(self._point.run_ids)
        if replaced:
            console.note(f"Replacing the run in {held.path}, which had other settings.")
            held.clear(replaced.previous.final if replaced.previous else None)
        self.write()

    def end(self, error: BaseException | None, *, reached_end: bool) -> None:
        if isinstance(error, KeyboardInterrupt):
            last = self._record.last_checkpoint
            kept = f"The last checkpoint is {last}." if last else "There is no checkpoint yet."
            console.note(f"Exited without saving. {kept}")
        status, outcome = _outcome(error, reached_end)
        *earlier, launch = self._record.starts
        launch = launch.model_copy(update={"ended": now(), "to_step": self._record.step, "outcome": outcome})
        self.update(status=status, starts=[*earlier, launch])
        if self._directory.world.is_first:
            # On a full disk, the error that ended the run says more than this one would.
            with contextlib.suppress(OnwardError) if error else contextlib.nullcontext():
                self.write()


def _continued_record(point: ResumePoint) -> RunRecord:
    if point.stored and not point.is_branch:
        # A kill right after a commit leaves run.json one checkpoint behind, and damage leaves it ahead.
        of_checkpoint = {key: getattr(point.stored, key) for key in ("last_checkpoint", "best_step", "kept_steps")}
        return (point.previous or point.stored).model_copy(update=of_checkpoint)
    if point.previous:
        return RunRecord(id=point.previous.id, starts=point.previous.starts)
    return RunRecord(id=secrets.token_hex(8))


def _environment_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Change]:
    found = changes.differences(old, new)
    if "onward" not in found:
        return found
    # Another version of onward has other source code, and may record libraries that the earlier one did not.
    return {key: change for key, change in found.items() if key in old and key != "onward_source"}


def _announce(point: ResumePoint, step: int, total_steps: int, reasons: list[str]) -> None:
    because = "; ".join(reasons)
    if point.checkpoint is None:
        if reasons:
            console.note(f"A resume of this run will not be bitwise identical ({because}).")
        return
    done = console.counted(point.checkpoint.passes, "micro-batch", "micro-batches")
    within = f", and {done} into the next" if point.checkpoint.passes else ""
    promise = "" if reasons or point.changes else ", bit for bit"
    console.note(f"Resuming from step {step} of {total_steps}{within}{promise} ({point.checkpoint.path}).")
    if reasons:
        kept = "The state is kept" if point.corrections else "The state and the order of examples are kept"
        console.note(f"The run is resumed, but not bitwise identical ({because}). {kept}.")
    if point.corrections and point.stored and point.stored.total_steps != total_steps:
        console.note(
            f"The run now has {total_steps} steps in place of {point.stored.total_steps}, "
            "and the learning rate follows the schedule of that length."
        )


def _outcome(error: BaseException | None, reached_end: bool) -> tuple[Status, str]:
    if isinstance(error, Stopped):
        return "stopped", f"stopped: {error.reason}"
    if isinstance(error, KeyboardInterrupt):
        return "stopped", "interrupted without a save"
    if is_clean_exit(error):
        return ("complete", "complete") if reached_end else ("stopped", "left the loop without a save")
    return "failed", f"failed: {error.cause if isinstance(error, OnwardError) else repr(error)}"


def _over_ranks(environments: list[dict[str, Any]]) -> dict[str, Any]:
    """One value for each key, or a list by rank where they differ: a preemption may replace any machine."""
    merged = {}
    for key in {key: None for environment in environments for key in environment}:
        values = [environment.get(key) for environment in environments]
        merged[key] = values[0] if values.count(values[0]) == len(values) else values
    return merged
