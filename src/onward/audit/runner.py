"""Audits the first steps of a user's job. Every launch is a process of its own, which writes to a scratch folder.

These are subprocesses and not a pool's workers, because the command may be any program, such as torchrun or another
environment's Python. A config is audited through the same `onward train` that its user runs, with its launcher.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onward import console, signals
from onward.audit.causes import why_not_repeated, why_not_resumed
from onward.audit.hooks import AuditHooks
from onward.audit.traces import AuditTrace, Case, TracePosition, compare, place_of, unsteady_names
from onward.checkpoint.manifest import Checkpoint
from onward.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError, OnwardError, TemporaryError

REPEAT, BOUNDARY, WITHIN = "repeat", "full_boundary", "full_mid_accumulation"

_LINES_SHOWN = 30


@dataclass(frozen=True)
class AuditRunner:
    command: Sequence[str]
    scratch: Path
    steps: int
    is_script: bool  # False for `onward train`, which tracks all its state

    def audit(self) -> Iterator[Case]:
        """A case for each kind of resume; or the one case `repeat`, if two plain runs already differ."""
        console.note(f"Running up to {self.steps} steps twice, to see whether the job repeats.")
        expected, again = self._run("first", self.steps), self._run("second", self.steps)
        unsteady = unsteady_names(expected, again)
        repeat = compare(REPEAT, expected, again, unsteady)
        if not repeat.exact:
            yield replace(repeat, cause=why_not_repeated(expected, again))
            return
        if unchecked := sorted(unsteady & set(expected.last["state"])):
            console.warn(f"The weights repeat, but {', '.join(unchecked[:4])} does not, and so is not compared.")
        for scenario, (step, micro_batches) in _stops(expected).items():
            where = f"after micro-batch {micro_batches} of step {step + 1}" if micro_batches else f"after step {step}"
            console.note(f"Stopping {where}, and resuming in a new process.")
            stopped = self._run(scenario, self.steps, stop_at=(step, micro_batches))
            resumed = self._run(scenario, expected.last["step"] - step)
            if place_of(resumed.start) != (step, micro_batches):
                raise OnwardError(f"The job stopped {where}, but did not resume from there.")
            case = compare(scenario, expected, resumed, unsteady)
            yield case if case.exact else replace(case, cause=why_not_resumed(expected, stopped, resumed, unsteady))

    def _run(self, name: str, steps: int, stop_at: TracePosition | None = None) -> AuditTrace:
        folder, traces = self.scratch / name, self.scratch / f"{name}.{'stopped' if stop_at else 'ended'}"
        hooks = AuditHooks(str(folder), stop_at, (), str(traces), steps, self.is_script, not self.is_script)
        output = self.scratch / "output.txt"
        code = execute(self.command, hooks.as_variables(), output)
        # Not by the exit code, which torchrun changes.
        trace = AuditTrace.read(traces)
        if trace is None or not (Checkpoint.at(folder, *stop_at).committed if stop_at else trace.reached_end):
            raise self._failure(code, trace, output)
        if not stop_at:
            shutil.rmtree(folder)
        return trace

    def _failure(self, code: int, trace: AuditTrace | None, output: Path) -> OnwardError:
        command = shlex.join(self.command) if self.is_script else "The job"
        if code == 0 and trace is None:
            return InputError(
                f"{command} ended without a loop over run.batches, so there is nothing to audit.",
                "The script must train within `with onward.Run(...) as run:`.",
            )
        if code == 0 and trace is not None:
            return InputError(
                f"{command} left its loop after step {trace.last['step']}, before the audit's last step.",
                "Give fewer --steps, or end the loop with run.finish().",
            )
        ending = "\n".join(output.read_text(errors="replace").splitlines()[-_LINES_SHOWN:])
        kind = {EXIT_BAD_INPUT: InputError, EXIT_STOPPED: TemporaryError}.get(code, OnwardError)
        return kind(f"{command} failed with exit code {code} in the audit. Its last lines:\n{ending}")


def _stops(expected: AuditTrace) -> dict[str, TracePosition]:
    """A little before the middle, which leaves the optimizer steps to gather state, and a fault steps to show."""
    first, last = expected.start["step"], expected.last["step"]
    middle = first + max(1, (last - first - 1) // 2)
    stops = {BOUNDARY: (middle, 0)} if middle < last else {}
    if within := [place for place in expected.lines if place[1]]:
        stops[WITHIN] = min(within, key=lambda place: (abs(place[0] - middle), place))
    if not stops:
        raise InputError(
            "The job has only one micro-batch, so there is no place to stop.", "Audit a job of 2 steps or more."
        )
    if WITHIN not in stops:
        console.note("Every step is a single micro-batch, so there is no stop within a step to audit.")
    if BOUNDARY not in stops:
        console.note("The job has a single step, so there is no boundary between steps to audit.")
    return stops


def stopped_by_signal() -> TemporaryError:
    return TemporaryError(f"The audit was stopped by {signals.received()}.", "Run the same command to start it again.")


def execute(command: Sequence[str], variables: Mapping[str, str], output: Path) -> int:
    with output.open("wb") as file:
        try:
            process = subprocess.Popen(
                command, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {command[0]}: {error.strerror}.", "Give the whole command: onward audit -- python train.py"
            ) from None
        try:
            while not signals.received():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(0.2)
            process.terminate()  # a launcher passes this on to its ranks, which a kill would not allow
            process.wait()
            raise stopped_by_signal()
        finally:
            process.kill()
