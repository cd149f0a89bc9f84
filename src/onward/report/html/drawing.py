"""Charts as geometry for the template. Places are per cent of the plot, so that it stretches and its text does not."""

import math
from dataclasses import dataclass

import numpy as np

from onward.report.html.parts import AreaChart, BarChart, Line, LineChart, Mark
from onward.report.parse.run_log import Floats
from onward.report.series import extremes
from onward.report.wording import figure

_BUCKETS = 500
_MOST_DOTS = 40
_LARGEST = 1e150  # so that no range overflows
_LOG_FROM_RATIO = 30


@dataclass(frozen=True)
class SvgShape:
    label: str
    colour: int
    style: str
    path: str
    dots: str = ""


@dataclass(frozen=True)
class Drawing:
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    shapes: list[SvgShape]
    marks: list[Mark]


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    log: bool = False

    @classmethod
    def over(cls, values: Floats, margin: float = 0, log: bool = False) -> "_Scale":
        spread = np.log10(values) if log else values
        low, high = (float(spread.min()), float(spread.max())) if len(spread) else (0, 1)
        if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
            pad = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1
            return cls(low - pad, high + pad, log)
        pad = margin * (high - low)
        return cls(low - pad if low or log else 0, high + pad, log)

    def place(self, values: Floats) -> Floats:
        return ((np.log10(values) if self.log else values) - self.low) / (self.high - self.low) * 100

    def ticks(self, most: int) -> list[tuple[float, str]]:
        values = self._log_ticks(most) if self.log else _round_values(self.low, self.high, most)
        labels = [_tick(value, value if self.log else np.abs(values).max()) for value in values]
        return list(zip(self.place(values).round(2).tolist(), labels, strict=True))

    def _log_ticks(self, most: int) -> Floats:
        if self.high - self.low > 3:
            return 10 ** _round_values(self.low, self.high, most, least_gap=1)
        decades = 10.0 ** np.arange(math.floor(self.low), self.high)
        values = np.outer(decades, [1, 3]).ravel()
        return np.asarray(values[(np.log10(values) >= self.low) & (np.log10(values) <= self.high)])


def _round_values(low: float, high: float, most: int, least_gap: float = 0) -> Floats:
    least = max((high - low) / most, least_gap)
    decade = 10.0 ** math.floor(math.log10(least))
    gap = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    return np.arange(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1, dtype=np.float64) * np.float64(gap)


def _tick(value: float, largest: float) -> str:
    if value == 0:
        return "0"
    if not 1e-3 <= largest < 1e15:
        mantissa, _, exponent = f"{value:.3e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for suffix, size, start in (("T", 1e12, 1e12), ("B", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e3, 1e4)):
        if largest >= start:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def _points(line: Line) -> tuple[Floats, Floats]:
    x, y = np.asarray(line.x, float), np.asarray(line.y, float)
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        x, y = x[finite], y[finite]
    kept = extremes(y, _BUCKETS)
    return x[kept].clip(-_LARGEST, _LARGEST), y[kept].clip(-_LARGEST, _LARGEST)


def _coordinates(across: _Scale, up: _Scale, x: Floats, y: Floats) -> list[str]:
    return [f"{left:.2f},{100 - height:.2f}" for left, height in zip(across.place(x), up.place(y), strict=True)]


def _drawing(y_label: str, across: _Scale, up: _Scale, shapes: list[SvgShape], marks: list[Mark]) -> Drawing:
    placed = [
        Mark(
            round(float(across.place(np.array(mark.x))), 2),
            round(100 - float(up.place(np.array(mark.y))), 2),
            mark.label,
        )
        for mark in marks
    ]
    y_ticks = [(round(100 - height, 2), label) for height, label in up.ticks(6)]
    inside = [mark for mark in placed if 0 <= mark.x <= 100 and 0 <= mark.y <= 100]
    return Drawing(f"{y_label}, log scale" if up.log else y_label, across.ticks(6), y_ticks, shapes, inside)


def draw_lines(chart: LineChart) -> Drawing:
    points = [_points(line) for line in chart.lines]
    every_x, every_y = (np.concatenate([[], *(pair[axis] for pair in points)]) for axis in (0, 1))
    log = chart.allow_log and len(every_y) > 0 and 0 < every_y.min() * _LOG_FROM_RATIO < every_y.max()
    across = _Scale.over(every_x)
    up = _Scale.over(np.append(every_y, 0) if chart.from_zero else every_y, 0.12 if chart.marks else 0.05, log)
    shapes = []
    for index, (line, (x, y)) in enumerate(zip(chart.lines, points, strict=True)):
        if coordinates := _coordinates(across, up, x, y):
            dots = "".join(f"M{pair}h0" for pair in coordinates) if len(x) <= _MOST_DOTS else ""
            colour = index if line.colour is None else line.colour
            shapes.append(
                SvgShape(line.label, colour, "dashed" if line.dashed else "line", "M" + " ".join(coordinates), dots)
            )
    return _drawing(chart.y_label, across, up, shapes, list(chart.marks))


def draw_areas(chart: AreaChart) -> Drawing:
    layers = [np.nan_to_num(np.asarray(layer, float), posinf=0, neginf=0) for layer in chart.layers.values()]
    total = sum(layers, np.zeros(np.shape(chart.x)))
    kept = extremes(total, _BUCKETS)
    x, total = np.asarray(chart.x, float)[kept], total[kept]
    across, up = _Scale.over(x), _Scale.over(np.append(total, 0), 0.12)
    shapes, below = [], np.zeros(len(x))
    for index, (label, layer) in enumerate(zip(chart.layers, layers, strict=True) if len(x) else ()):
        above = below + layer[kept]
        outline = _coordinates(across, up, x, above) + _coordinates(across, up, x, below)[::-1]
        shapes.append(SvgShape(label, index, "area", f"M{' '.join(outline)}Z"))
        below = above
    peaks = [Mark(x[total.argmax()], total.max(), chart.peak_label or f"peak {figure(total.max())}")] if len(x) else []
    return _drawing(chart.y_label, across, up, shapes, peaks)


def bar_lengths(chart: BarChart) -> list[tuple[str, float, str]]:
    """The label, the length in per cent, and the value in words."""
    drawn = {label: value if math.isfinite(value) and value > 0 else 0 for label, value in chart.bars.items()}
    longest = max(drawn.values(), default=0) or 1
    return [(label, round(100 * drawn[label] / longest, 2), chart.write(value)) for label, value in chart.bars.items()]
