"""The figures of a run: how it went, and what it cost."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from onward.report.findings.collect import findings_of, is_unfinished
from onward.report.findings.finding import Finding
from onward.report.lr_schedule import RecoveredSchedule, recover_schedule
from onward.report.parse.run_log import Curve, RunLog
from onward.report.parse.task_figures import learns_from_rewards
from onward.report.pretraining import evaluation_sets, mfu, perplexity, sources
from onward.report.series import per_step, reply_curves
from onward.report.task_results import task_results


@dataclass(frozen=True)
class Summary:
    run: RunLog
    figures: dict[str, float]  # those that are known, by their names in the JSON
    schedule: RecoveredSchedule | None
    findings: list[Finding]

    @property
    def has_alarms(self) -> bool:
        return any(finding.alarm for finding in self.findings)

    @property
    def is_wholly_checked(self) -> bool:
        """Only then may a report say that there are no alarms."""
        return not self.run.unchecked and not self.run.warnings

    def as_json(self) -> dict[str, Any]:
        run = self.run
        document: dict[str, Any] = {"name": run.name, "format": run.format, "step_unit": run.step_unit}
        document |= {"status": run.status} if run.status else {}
        document |= {key: _plain(value, whole=key in _COUNTS) for key, value in self.figures.items()}
        if self.schedule:
            document["schedule"] = {key: value for key, value in asdict(self.schedule).items() if value is not None}
        document |= {"changed_settings": dict(run.changed_settings)} if run.changed_settings else {}
        by_name = {"evaluation_sets": evaluation_sets(run), "sources": sources(run)}
        document |= {key: figures for key, figures in by_name.items() if figures}
        if run.reply_metrics:
            document["reply_metrics"] = {metric: _last(reply_curves(run, metric)[""]) for metric in run.reply_metrics}
        document |= {"unchecked": list(run.unchecked)} if run.unchecked else {}
        document |= {"warnings": list(run.warnings)} if run.warnings else {}
        document["findings"] = [
            asdict(finding) | {"step": None if finding.step is None else _plain(finding.step, whole=True)}
            for finding in self.findings
        ]
        return document


_COUNTS = frozenset(
    {"points", "first_step", "last_step", "total_steps", "tokens", "tokens_per_step", "devices", "resumes"}
    | {"peak_memory_bytes", "peak_reserved_bytes", "samples", "cases", "exact_cases"}
)


def _plain(value: float, whole: bool) -> float:
    return int(value) if whole and float(value).is_integer() else float(value)


def summarise(runs: Iterable[RunLog]) -> list[Summary]:
    with np.errstate(all="ignore"):  # a diverged run overflows
        return [_summary(run) for run in runs]


def _summary(run: RunLog) -> Summary:
    schedule = recover_schedule(run.curve("learning_rate"), run.total_steps) if run.step_unit == "step" else None
    total_steps = run.total_steps or (schedule.total_steps if schedule else None)
    left = _seconds_left(run, total_steps)
    loss = run.curve("loss")
    points = np.union1d(loss.steps, run.curve("reward").steps) if learns_from_rewards(run) else loss.steps
    figures = {
        "points": len(points),
        "first_step": points[0] if len(points) else None,
        "last_step": points[-1] if len(points) else None,
        "total_steps": total_steps,
        "last_loss": _last(loss),
        "last_eval_loss": _last(run.curve("eval_loss")),
        "last_eval_perplexity": perplexity(run, _last(run.curve("eval_loss"))),
        "last_accuracy": _last(run.curves.get("eval_accuracy", run.curve("accuracy"))),
        **{result.key: result.last for result in task_results(run)},
        **_cost(run),
        "seconds_left": left,
        "peak_memory_bytes": _peak(run.curve("memory")),
        "peak_reserved_bytes": _peak(run.curve("reserved_memory")),
        "resumes": len(run.restarts) or None,
        "samples": len(run.curve("memory")) if run.step_unit == "sample" else None,
        "cases": len(run.cases) or None,
        "exact_cases": sum(case.exact for case in run.cases) if run.cases else None,
    }
    known = {key: value for key, value in figures.items() if value is not None}
    return Summary(run, known, schedule, findings_of(run, total_steps, left))


def _last(curve: Curve) -> float | None:
    return float(curve.values[-1]) if len(curve) else None


def _peak(memory: Curve) -> float | None:
    return round(memory.finite().values.max()) if len(memory.finite()) else None


def _median(curve: Curve) -> float | None:
    return float(np.median(curve.finite().values)) if len(curve.finite()) else None


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below and math.isfinite(above / below) else None


def _cost(run: RunLog) -> dict[str, float | None]:
    tokens = _last(run.curve("tokens"))
    seconds, device_seconds = (_greatest(run.curve(key)) for key in ("seconds", "device_seconds"))
    devices = _devices(run)
    if device_seconds is None and seconds and devices:
        device_seconds = seconds * devices
    speed = _median(run.curve("tokens_per_second")) or _tokens_a_second(run, "seconds")
    device_speed = _tokens_a_second(run, "device_seconds") or _median(run.curve("tokens_per_second_per_device"))
    return {
        "tokens": tokens,
        "tokens_per_step": _tokens_per_step(run),
        "seconds": seconds or None,
        "devices": devices,
        "device_hours": _ratio(device_seconds, 3600),
        "tokens_per_second": speed,
        "tokens_per_second_per_device": device_speed or _ratio(speed, devices),
        "mfu": mfu(run, device_speed),
    }


def _greatest(total: Curve) -> float | None:
    return float(total.values.max()) if len(total) else None


def _devices(run: RunLog) -> float | None:
    if isinstance(ranks := run.details.get("ranks"), int):
        return ranks
    # From the latest entries, since a run may move to other machines.
    wall, device = (per_step(run.curve(key), run).values[-5:].sum() for key in ("seconds", "device_seconds"))
    ratio = _ratio(device, wall) or _ratio(_last(run.curve("device_seconds")), _last(run.curve("seconds")))
    return (round(ratio) or None) if ratio else _last(run.curve("devices"))


def _tokens_a_second(run: RunLog, clock: str) -> float | None:
    tokens, time = run.curve("tokens"), run.curve(clock)
    if not len(tokens) or len(time) < min(2, len(tokens)):
        return None
    overall = _ratio(tokens.values[-1], time.values[-1])
    recent = _ratio(tokens.values[-1] - tokens.values[0], time.values[-1] - time.values[0])
    # A log that begins in the middle of a run counts all its tokens, but only its own time.
    return recent if overall and recent and overall > 1.2 * recent else overall


def _tokens_per_step(run: RunLog) -> float | None:
    tokens = run.curve("tokens")
    if run.step_unit != "step" or not len(tokens):
        return None
    sizes = per_step(tokens, run)
    usual = _median(sizes)
    return usual if (sizes.values == usual).sum() * 2 > len(sizes) else _ratio(tokens.values[-1], tokens.steps[-1])


def _seconds_left(run: RunLog, total_steps: int | None) -> float | None:
    if not total_steps or not is_unfinished(run, total_steps):
        return None
    time = run.curve("seconds")
    pace = per_step(time, run).values
    recent = float(np.median(pace[-max(10, len(pace) // 10) :])) if len(pace) else _ratio(_last(time), run.step)
    left = (recent or math.nan) * max(0, total_steps - (run.step or 0))
    return left if math.isfinite(left) else None
