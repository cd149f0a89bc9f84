"""Charts as the figures that plotly.js draws in the browser. templates/charts.js adds their colours and style."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.console import printable
from onward.report.html.parts import AreaChart, BarChart, Line, LineChart, Mark
from onward.report.parse.run_log import Floats
from onward.report.series import extremes, late_ceiling
from onward.report.wording import figure

_BUCKETS = 1000  # a longer curve keeps only the lowest and the highest point of each
_MOST_DOTS = 40
_LONGEST_LABEL = 50  # within a chart; the legend has the whole name
_LARGEST = 1e150  # so that no range overflows
_LOG_FROM_RATIO = 30
_DASHES = ("", "5 4", "1.5 2.5", "10 3 2 3", "13 4", "2 7", "7 3 2 3 2 3", "9 9")  # lengths of strokes and gaps


@dataclass(frozen=True)
class LegendEntry:
    label: str
    colour: int
    style: str
    dashes: str = ""


@dataclass(frozen=True)
class Drawing:
    y_label: str
    legend: list[LegendEntry]
    figure: dict[str, Any]


def draw_lines(chart: LineChart) -> Drawing:
    points = [_points(line) for line in chart.lines]
    values = np.concatenate([[], *(y for _, y in points)])
    ceiling = _ceiling(chart, points, values)
    values = values if ceiling is None else values[values <= ceiling]
    is_log = chart.allow_log and len(values) > 0 and 0 < values.min() * _LOG_FROM_RATIO < values.max()
    legend, traces = [], []
    for index, (line, (x, y)) in enumerate(zip(chart.lines, points, strict=True)):
        if len(x):
            colour = index if line.colour is None else line.colour
            dashes = _DASHES[line.dashed % len(_DASHES)]
            legend.append(LegendEntry(line.label, colour, "dashed" if dashes else "line", dashes))
            traces.append(_trace(legend[-1], x, y) | {"mode": "lines+markers" if len(x) <= _MOST_DOTS else "lines"})
    is_constant = len(values) > 0 and values.min() == values.max()  # the axis would span 1, whatever the value
    from_zero = chart.from_zero or is_constant
    y_axis: dict[str, Any] = {"type": "log" if is_log else "linear", "rangemode": "tozero" if from_zero else "normal"}
    y_label = f"{chart.y_label}, log scale" if is_log else chart.y_label
    if ceiling is not None:
        low, high = (math.log10(end) if is_log else float(end) for end in (values.min(), ceiling))
        y_axis["range"] = [low - (high - low) / 20, high]
        y_label += "; the first steps are off the scale"
    legend += [LegendEntry(rules.label, rules.colour, "dotted") for rules in chart.rules]
    shapes = [{"x": [float(x) for x in rules.x], "colour": rules.colour} for rules in chart.rules]
    return Drawing(y_label, legend, _figure(traces, chart.marks, chart.x_label, y_axis) | {"rules": shapes})


def _ceiling(chart: LineChart, points: Sequence[tuple[Floats, Floats]], values: Floats) -> float | None:
    """What a finding has marked stays in sight."""
    ceiling = late_ceiling(np.concatenate([[], *(x for x, _ in points)]), values) if chart.scales_to_late else None
    return None if ceiling is None or any(mark.y > ceiling for mark in chart.marks) else ceiling


def draw_areas(chart: AreaChart) -> Drawing:
    layers = [np.nan_to_num(np.asarray(layer, float), posinf=0, neginf=0) for layer in chart.layers.values()]
    total = sum(layers, np.zeros(np.shape(chart.x)))
    kept = extremes(total, _BUCKETS)
    x, total = np.asarray(chart.x, float)[kept], total[kept]
    legend = [LegendEntry(label, index, "area") for index, label in enumerate(chart.layers)]
    traces = [
        _trace(entry, x, layer[kept]) | {"mode": "none", "stackgroup": "all"}
        for entry, layer in zip(legend, layers, strict=True)
    ]
    peaks = [Mark(x[total.argmax()], total.max(), chart.peak_label or f"peak {figure(total.max())}")] if len(x) else []
    return Drawing(chart.y_label, legend, _figure(traces, peaks, chart.x_label, {"rangemode": "tozero"}))


def bar_lengths(chart: BarChart) -> list[tuple[str, float, str]]:
    """The label, the length in per cent, and the value in words. Bars need no axis, so they are plain HTML."""
    drawn = {label: value if math.isfinite(value) and value > 0 else 0 for label, value in chart.bars.items()}
    longest = max(drawn.values(), default=0) or 1
    return [(label, round(100 * drawn[label] / longest, 2), chart.write(value)) for label, value in chart.bars.items()]


def _points(line: Line) -> tuple[Floats, Floats]:
    x, y = np.asarray(line.x, float), np.asarray(line.y, float)
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        x, y = x[finite], y[finite]
    kept = extremes(y, _BUCKETS)
    return x[kept].clip(-_LARGEST, _LARGEST), y[kept].clip(-_LARGEST, _LARGEST)


def _trace(entry: LegendEntry, x: Floats, y: Floats) -> dict[str, Any]:
    line = {"dash": ",".join(f"{length}px" for length in entry.dashes.split()) or "solid"}
    return {"name": _as_text(entry.label), "x": x.tolist(), "y": y.tolist(), "line": line, "colour": entry.colour}


def _figure(
    traces: list[dict[str, Any]], marks: Sequence[Mark], x_label: str, y_axis: dict[str, Any]
) -> dict[str, Any]:
    shown = [
        {"x": float(mark.x), "y": float(mark.y), "text": _as_text(mark.label)}
        for mark in marks
        if abs(mark.x) <= _LARGEST and abs(mark.y) <= _LARGEST
    ]
    return {"traces": traces, "marks": shown, "xLabel": _as_text(x_label), "yAxis": y_axis}


def _as_text(label: str) -> str:
    """plotly.js reads tags, links among them, and `%{...}` in its labels. It shows entities as their characters."""
    if len(label) > _LONGEST_LABEL:  # the names of runs tend to differ at their ends
        label = "\N{HORIZONTAL ELLIPSIS}" + label[-_LONGEST_LABEL:]
    return html.escape(printable(label), quote=False).replace("%", "&#37;")
