"""Everything that is wrong with a run, or worth knowing about it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from onward.console import counted, format_bytes, format_duration
from onward.report.findings.finding import Finding
from onward.report.findings.learning import learning_findings
from onward.report.findings.preferences import NO_MARGIN, preference_findings
from onward.report.findings.reinforcement import reinforcement_findings
from onward.report.findings.replies import reply_findings
from onward.report.findings.trend import trend_of
from onward.report.parse.formats import run_folder
from onward.report.parse.run_log import Mask, Restart, RunLog, family
from onward.report.parse.task_figures import in_training, learns_from_rewards, samples_replies
from onward.report.series import current_loss, evaluation_losses, in_blocks, noise_of, throughput
from onward.report.wording import figure, place

_MOST_OF_A_KIND = 6
_MOST_OPENING_OVERFLOWS = 40  # Megatron halves a scale of 2**32
_WHY_UNFINISHED = {"running": "is marked as running, and is at", "stopped": "stopped at", "failed": "failed at"}


def findings_of(run: RunLog, total_steps: int | None, seconds_left: float | None) -> list[Finding]:
    """Alarms first."""
    found = [
        *learning_findings(run),
        *reinforcement_findings(run),
        *preference_findings(run),
        *reply_findings(run),
        *_non_finite(run),
        *_skipped_updates(run),
        *(finding for restart in run.restarts for finding in _restart(run, restart)),
        *_slower(run),
        *_growing_memory(run),
        *_inexact_cases(run),
        *_incomplete(run, total_steps, seconds_left),
        *_without_steps(run),
        *(Finding("assumed_unit", None, assumption, alarm=False) for assumption in run.assumptions),
    ]
    if any(finding.kind == NO_MARGIN for finding in found):  # it says the same, with the remedy
        found = [finding for finding in found if finding.kind != "no_learning"]
    return sorted(_within_reason(found), key=lambda finding: not finding.alarm)


def _within_reason(found: list[Finding]) -> Iterator[Finding]:
    totals, seen = Counter(finding.kind for finding in found), Counter[str]()
    for finding in found:
        seen[finding.kind] += 1
        more = totals[finding.kind] - _MOST_OF_A_KIND
        if seen[finding.kind] == _MOST_OF_A_KIND and more > 0:
            yield Finding(finding.kind, finding.step, f"{finding.message} {more:,} more are not listed.", finding.alarm)
        elif seen[finding.kind] <= _MOST_OF_A_KIND:
            yield finding


def _non_finite(run: RunLog) -> Iterator[Finding]:
    watched = {"The loss": run.curve("loss")}
    watched |= {f"The evaluation loss{name and f' on {name}'}": curve for name, curve in evaluation_losses(run).items()}
    for subject, curve in watched.items():
        if len(bad := curve.steps[~np.isfinite(curve.values)]):
            share = f"{len(bad):,} of {len(curve):,} entries"
            yield Finding("non_finite", bad[0], f"{subject} is not finite in {share}, first at {place(run, bad[0])}.")
    others = family(run, "non_finite")
    for key in ("accuracy", "eval_accuracy", "reward", "learning_rate"):
        curve = run.curve(key)
        if not np.isfinite(curve.values).all():
            others[key] = curve.where(~np.isfinite(curve.values))
    if others:
        first = min(curve.steps[0] for curve in others.values())
        names = ", ".join(list(others)[:4]) + (f" and {len(others) - 4} more" if len(others) > 4 else "")
        yield Finding("non_finite", first, f"Values of {names} are not finite, first at {place(run, first)}.")


def _without_steps(run: RunLog) -> Iterator[Finding]:
    if run.step_unit == "record":
        message = "No step was found in the log, so its records are numbered instead."
        yield Finding("no_step", None, f"{message} Figures for one step, such as its time, are not added up.", False)


def _skipped_updates(run: RunLog) -> Iterator[Finding]:
    norms, skipped = run.curve("grad_norm"), run.curve("skipped_steps")
    for sign, curve, bad in (
        ("The gradient norm is not finite", norms, ~np.isfinite(norms.values)),
        ("Updates were skipped for values that are not finite", skipped, skipped.values > 0),
    ):
        if bad.any():
            first, entries = curve.steps[bad.argmax()], max(len(curve), len(run.curve("loss")))
            message = f"{sign} in {bad.sum():,} of {entries:,} entries, first at {place(run, first)}."
            if _is_loss_scaling(run, bad):
                yield Finding("loss_scale", first, f"{message} That is usual as fp16 adjusts its scale.", alarm=False)
            else:
                # Trainer does not log its scale, so an odd overflow that passed may be fp16's too.
                passed = curve is norms and bad.mean() <= 0.05 and not bad[-1]
                yield Finding("non_finite", first, message, alarm=not passed)


def _is_loss_scaling(run: RunLog, overflowed: Mask) -> bool:
    """fp16 overflows on purpose: at the start until its scale is low enough, and now and then as it tries a higher."""
    # onward counts its back-offs apart, so what it skips is a fault.
    if run.format == run_folder.FORMAT or overflowed[-3:].all() or not np.isfinite(run.curve("loss").values).all():
        return False
    opening, scales = int(overflowed.argmin()), run.curve("loss_scale").values
    if not opening and not (scales > 1).any():
        return False
    return bool(opening <= _MOST_OPENING_OVERFLOWS and overflowed[opening:].mean() <= 0.2 and (scales != 1).all())


def _restart(run: RunLog, restart: Restart) -> Iterator[Finding]:
    if restart.exact:
        return
    jumps = [*_loss_jump(run, restart), *_rate_jump(run, restart)] if len(run.restarts) <= 100 else []
    message = f"The run started again at {place(run, restart.step)}, after reaching {figure(restart.reached)}."
    if restart.changes:
        message += f" Changed: {restart.changes.rstrip('.')}."
    yield Finding("restart", restart.step, " ".join([message, *jumps]), alarm=bool(jumps))


def _loss_jump(run: RunLog, restart: Restart) -> Iterator[str]:
    loss = current_loss(run).finite()
    row = int(np.searchsorted(loss.steps, restart.step))
    if row < 4 or row == len(loss) or learns_from_rewards(run):
        return
    earlier = loss.values[max(0, row - 30) : row]
    before, after = np.median(earlier[-3:]), np.median(loss.values[row : row + 3])
    # A curve that was falling fast goes on falling.
    expected = 4 * min(0, np.median(np.diff(earlier[-6:])))
    margin = max(5 * noise_of(earlier), 0.05 * abs(before))
    if not expected - margin <= after - before <= margin:
        yield f"The loss jumps across it, from {figure(before)} to {figure(after)}."


def _rate_jump(run: RunLog, restart: Restart) -> Iterator[str]:
    rates = run.curve("learning_rate").finite()
    row = int(np.searchsorted(rates.steps, restart.step))
    if row < 2 or row == len(rates):
        return
    first = max(0, row - 4)
    slopes = np.abs(np.diff(rates.values[first : row + 1]) / np.diff(rates.steps[first : row + 1]))
    before, after = rates.values[row - 1], rates.values[row]
    following = np.abs(np.diff(rates.values[row : row + 2])).sum()
    if slopes[-1] > 3 * slopes[:-1].max() and abs(after - before) > max(0.05 * before, 1.5 * following):
        yield f"The learning rate jumps across it, from {figure(before)} to {figure(after)}."


def _slower(run: RunLog) -> Iterator[Finding]:
    speed, unit = throughput(run)
    # Where replies are sampled, the speed follows their length and how many of them are learnt from.
    if len(speed) < 12 or samples_replies(run):
        return
    count = max(4, len(speed) // 10)
    early, late = speed.values[: len(speed) // 3], speed.values[-count:]
    usual, now = np.median(early), np.median(late)
    if now < 0.75 * usual and np.quantile(late, 0.75) < np.quantile(early, 0.25) - 2 * noise_of(early):
        # The point that best parts the fast entries from the slow ones.
        step = speed.steps[np.cumsum(np.sign(speed.values - (usual + now) / 2))[:-1].argmax() + 1]
        message = f"Throughput fell from {figure(usual)} to {figure(now)} {unit}, from about {place(run, step)} on."
        yield Finding("throughput_drop", step, message)


def _growing_memory(run: RunLog) -> Iterator[Finding]:
    memory = run.curve("memory").finite()
    length = trend_of(in_training(run, "completions/max_length", "completion_length"))
    if len(memory) < 10 or (length and length.late > 1.1 * length.early):  # longer replies need more
        return
    fifths = in_blocks(memory.values, len(memory) // 5)[-5:]
    levels = np.median(fifths, axis=1)
    if run.step_unit == "sample":
        # A trace rises through every forward pass. Only what is left after each fall can be a leak.
        falls = (np.maximum.accumulate(fifths, axis=1) - fifths).max(axis=1)
        levels = fifths.min(axis=1) * (falls > 0.05 * levels).all()
    # Caches fill early and a running peak levels off, but a leak keeps its pace.
    gains = np.diff(levels[1:])
    if gains.sum() > max(0.1 * levels[1], 4 * noise_of(levels), 0) and gains.min() > gains.sum() / 6:
        step = memory.steps[-4 * fifths.shape[1]]
        message = f"Memory keeps growing: from {format_bytes(levels[1])} after {place(run, step)}"
        yield Finding("memory_growth", step, f"{message} to {format_bytes(levels[-1])} near the end.")


def _inexact_cases(run: RunLog) -> Iterator[Finding]:
    totals = Counter(case.scenario for case in run.cases)
    for scenario, total in totals.items():
        if inexact := [case for case in run.cases if case.scenario == scenario and not case.exact]:
            step = min(
                (case.first_divergent_step for case in inexact if case.first_divergent_step is not None), default=None
            )
            where = "" if step is None else f", and differed from step {step:,} on"
            message = f"{scenario} did not resume exactly in {len(inexact)} of {counted(total, 'case')}{where}."
            # An audit leaves state out on purpose. Only a complete checkpoint has to resume exactly.
            complete = scenario.startswith("full")
            yield Finding(
                "inexact_resume", step, message if complete else f"With state left out, {message}", alarm=complete
            )


def _incomplete(run: RunLog, total_steps: int | None, seconds_left: float | None) -> Iterator[Finding]:
    if not is_unfinished(run, total_steps):
        return
    step = run.step or 0
    message = f"The run {_WHY_UNFINISHED.get(run.status or '', 'has reached')} {place(run, step)}"
    if total_steps:
        message += f" of {total_steps:,} ({step / total_steps:.1%})"
    if seconds_left is not None:
        message += f", with about {format_duration(seconds_left)} of training left"
    yield Finding("incomplete", step, f"{message}.", alarm=run.status == "failed")


def is_unfinished(run: RunLog, total_steps: int | None) -> bool:
    if run.status:
        return run.status != "complete"
    if total_steps is None or run.step is None:
        return False
    # The last steps of a finished run may fall short of another entry.
    return bool(total_steps - run.step > np.diff(run.curve("loss").steps[-20:]).max(initial=1))
