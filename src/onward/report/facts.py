"""A summary's figures in words, for the terminal and the page alike."""

from collections.abc import Callable

from onward.console import counted, format_bytes, format_duration
from onward.report.lr_schedule import RecoveredSchedule
from onward.report.parse.run_log import FINISHED, SHARES, RunLog
from onward.report.parse.task_figures import learns_preferences
from onward.report.pretraining import sets_in_words, sources_in_words
from onward.report.series import reply_curves
from onward.report.summary import Summary
from onward.report.task_results import results_in_words
from onward.report.wording import compact, figure, per_cent

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "last_loss": ("Last loss", figure),
    "last_eval_loss": ("Last evaluation loss", figure),
    "last_eval_perplexity": ("Perplexity", figure),
    "last_accuracy": ("Last accuracy", per_cent),
    "tokens": ("Tokens", compact),
    "tokens_per_step": ("Tokens a step", figure),
    "seconds": ("Training time", format_duration),
    "seconds_left": ("Time left", format_duration),
    "devices": ("Devices", figure),
    "device_hours": ("Device-hours", lambda hours: f"{hours:,.1f}" if hours >= 10 else figure(hours)),
    "tokens_per_second": ("Tokens/s", figure),
    "tokens_per_second_per_device": ("Tokens/s/device", figure),
    "mfu": ("MFU", per_cent),
    "peak_memory_bytes": ("Peak memory", format_bytes),
    "peak_reserved_bytes": ("Peak reserved", format_bytes),
    "samples": ("Samples", figure),
    "cases": ("Cases", figure),
    "exact_cases": ("Exact cases", figure),
}


def facts_of(summary: Summary) -> dict[str, str]:
    run, figures = summary.run, summary.figures
    facts = {"Status": run.status} if run.status else {}
    if figures["points"]:
        span = f"{figure(figures['first_step'])} to {figure(figures['last_step'])}"
        total = f" of {figure(figures['total_steps'])}" if "total_steps" in figures else ""
        facts[f"{run.step_unit.capitalize()}s"] = span + total
        facts["Points"] = figure(figures["points"])
    elif not run.cases and "samples" not in figures:
        facts["Points"] = "no training loss is logged"
    facts |= results_in_words(run) | reply_results(run, with_first=True)
    facts |= {label: write(figures[key]) for key, (label, write) in _FIGURES.items() if key in figures}
    facts |= sets_in_words(run) | sources_in_words(run)
    if learns_preferences(run) and {"preference_accuracy", "eval_preference_accuracy"} & set(figures):
        facts.pop("Last accuracy", None)
    elif "last_accuracy" in figures and "eval_accuracy" not in run.curves:
        facts["Last accuracy"] += " (training)"
    if run.restarts:
        exact = sum(restart.exact for restart in run.restarts)
        facts["Resumes"] = f"{len(run.restarts):,}" + (f" ({exact:,} exact)" if exact else "")
    if where := [f"{key[5:]} {value}" for key, value in run.details.items() if key.startswith("peak ") and value]:
        facts["Peak at"] = ", ".join(where)
    if summary.schedule:
        facts["Schedule"] = _schedule(summary.schedule)
    return facts


def metric_label(metric: str) -> str:
    return "Replies that stop" if metric == FINISHED else metric


def reply_results(run: RunLog, *, with_first: bool = False) -> dict[str, str]:
    """The last value of each metric of the replies."""
    results = {}
    for metric in run.reply_metrics:
        values, write = reply_curves(run, metric)[""].values, per_cent if metric in SHARES else figure
        first = f", from {write(values[0])}" if with_first and len(values) > 1 else ""
        results[metric_label(metric)] = write(values[-1]) + first
    return results


def _schedule(schedule: RecoveredSchedule) -> str:
    rise = f"warm-up over {counted(schedule.warmup_steps, 'step')} to" if schedule.warmup_steps else "from"
    if schedule.kind == "constant":
        return f"constant: {rise if schedule.warmup_steps else 'at'} {figure(schedule.peak)}"
    floor = f"{figure(schedule.min_ratio)} of the peak" if schedule.min_ratio else "0"
    last = f" over the last {counted(schedule.decay_steps, 'step')}" if schedule.decay_steps else ""
    return f"{schedule.kind}: {rise} {figure(schedule.peak)}, down to {floor} at step {schedule.total_steps:,}{last}"
