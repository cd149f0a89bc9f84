"""The report as text."""

import shutil
import textwrap
from collections.abc import Sequence

import numpy as np

from onward.console import printable
from onward.report.facts import facts_of
from onward.report.parse.run_log import Curve, RunLog
from onward.report.series import current_loss
from onward.report.summary import Summary
from onward.report.wording import PARTLY_CHECKED, figure, unchecked_figures

_PLOT_ROWS = 8
_PLOT_COLUMNS = 60
_MOST_NAMES = 100


def as_text(summaries: Sequence[Summary]) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 40), 120)
    return "\n\n".join("\n".join(_lines(summary, width)) for summary in summaries)


def _lines(summary: Summary, width: int) -> list[str]:
    run, facts = summary.run, facts_of(summary)
    lines = [_one_line(f"{run.name} ({run.format})")]
    label_width = max(map(len, facts), default=0) + 2
    for label, text in facts.items():
        lines += _wrapped(f"  {label:<{label_width}}", text, width)
    lines += [*_plot(run, min(_PLOT_COLUMNS, width - 16)), ""]
    for finding in summary.findings:
        lines += _wrapped(f"  {'!' if finding.alarm else '-'} {finding.kind}: ", finding.message, width, indent=4)
    if run.unchecked:
        more = len(run.unchecked) - _MOST_NAMES
        rest = f" --json names {more:,} more." if more > 0 else ""
        lines += _wrapped("  - unchecked: ", unchecked_figures(run.unchecked[:_MOST_NAMES]) + rest, width, indent=4)
    for warning in run.warnings:
        lines += _wrapped("  - not read: ", warning, width, indent=4)
    if not summary.has_alarms:
        lines += _wrapped("  ", "No alarms." if summary.is_wholly_checked else PARTLY_CHECKED, width)
    return lines


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _wrapped(lead: str, text: str, width: int, indent: int | None = None) -> list[str]:
    following = " " * (indent or len(lead))
    return textwrap.wrap(
        _one_line(text), width, initial_indent=lead, subsequent_indent=following, break_on_hyphens=False
    )


def _plot(run: RunLog, columns: int) -> list[str]:
    """Every point is drawn, so that a spike shows."""
    title, curve = "loss", current_loss(run).finite()
    if run.step_unit == "sample":
        title, curve = "memory, MiB", Curve(run.curve("memory").steps, run.curve("memory").values / 2**20).finite()
    if len(curve) < 2:
        return []
    low, high = curve.values.min(), curve.values.max()
    # Halved, so that the range of a diverged loss does not overflow.
    rows = ((curve.values / 2 - low / 2) / ((high / 2 - low / 2) or 1) * (_PLOT_ROWS - 1)).round().astype(int)
    across = ((curve.steps - curve.steps[0]) / (curve.steps[-1] - curve.steps[0]) * (columns - 1)).round().astype(int)
    grid = np.full((_PLOT_ROWS, columns), " ")
    grid[rows, across] = "*"
    labels = [figure(low), *[""] * (_PLOT_ROWS - 2), figure(high)]
    margin = max(map(len, labels)) + 2
    body = [f"{label:>{margin}} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)][::-1]
    first, last = f"{run.step_unit} {figure(curve.steps[0])}", figure(curve.steps[-1])
    axis = [f"{'':{margin}} +{'-' * columns}", f"{'':{margin}}  {first}{last:>{max(0, columns - len(first))}}"]
    return ["", f"  {title}", *body, *axis]
