"""Recovers the learning-rate schedule from the logged learning rates.

The curve's geometry suggests a few whole-numbered schedules, and each is then held against the log itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onward.report.parse.run_log import Curve, Floats
from onward.schedules import Schedule, ScheduleKind

# The row of step s holds schedule(s - 1) in Trainer, schedule(s) in Megatron, and schedule(s + 1) in Lightning.
_LAGS = (1, 0, -1)
# By lag, what a warm-up may add above and below the line of done / warmup: (1, 0) in llm.c, (1, 1) in nanoGPT.
_RAMPS = {0: ((1, 0), (1, 1)), 1: ((1, 0),)}
_FIT_POINTS = 150
_CHECK_POINTS = 3000
_FLOAT32 = 5e-7


@dataclass(frozen=True)
class RecoveredSchedule:
    kind: ScheduleKind
    peak: float
    warmup_steps: int
    total_steps: int | None  # a constant learning rate does not show it
    min_ratio: float
    decay_steps: int | None = None  # of `wsd`


@dataclass(frozen=True)
class _Shape:
    fall: ScheduleKind
    lag: int
    warmup: int
    fall_start: int
    total: int
    has_floor: bool
    ramp: tuple[int, int] = (0, 0)

    def basis(self, steps: Floats) -> Floats:
        """The rates are a weighted sum of these columns: one for the peak, and one for the floor."""
        fall = Schedule(self.fall, 1, self.total, self.fall_start)
        done = [max(0, int(step) - self.lag) for step in steps]
        height = np.array([fall.learning_rate(max(count, self.fall_start)) for count in done])
        above, below = np.array(done, float) + self.ramp[0], self.warmup + self.ramp[1]
        peak = height * np.minimum(1, above / below) if below else height
        return np.column_stack([peak, 1 - height] if self.has_floor else [peak])


@dataclass(frozen=True)
class _Fit:
    shape: _Shape
    peak: float
    floor: float
    misfit: float  # the worst error, as a share of what the log's rounding allows


def recover_schedule(rates: Curve, declared_total: int | None = None) -> RecoveredSchedule | None:
    """None where no schedule gives every logged rate to the digits that were logged."""
    rates = rates.finite()
    if len(rates) < 3 or rates.values.min() < 0 or rates.values.max() <= 0 or (rates.steps % 1 != 0).any():
        return None
    checked = _thinned(rates, _CHECK_POINTS)
    rounding = _Rounding.of(checked.values)
    sample = _thinned(rates, _FIT_POINTS)
    shapes = dict.fromkeys(_shapes(rates, declared_total))
    fits = [fit for shape in shapes if (fit := _fit(shape, sample, rounding)).misfit <= 1]
    if not fits:
        return None
    # Among those that the log cannot tell apart, the plainest is the likeliest.
    good_enough = 3 * min(fit.misfit for fit in fits) + 1e-6
    best = min((fit for fit in fits if fit.misfit <= good_enough), key=lambda fit: _oddness(fit.shape, declared_total))
    best = _fit(best.shape, checked, rounding)
    shape = best.shape
    if best.misfit > 1:
        return None
    peak, ratio = _plainest(best, checked, rounding)
    if shape.fall == "constant":
        return RecoveredSchedule("constant", peak, shape.warmup, declared_total, 1.0)
    longer = replace(shape, total=shape.total + max(2, shape.total // 10))
    if shape.total != declared_total and _fit(longer, sample, rounding).misfit <= 1:
        return None  # too little of the fall was logged to say where it ends
    if shape.fall_start > shape.warmup:
        return RecoveredSchedule("wsd", peak, shape.warmup, shape.total, ratio, shape.total - shape.fall_start)
    return RecoveredSchedule(shape.fall, peak, shape.warmup, shape.total, ratio)


def _plainest(fit: _Fit, rates: Curve, rounding: "_Rounding") -> tuple[float, float]:
    """The peak and the floor's ratio, in the fewest digits that still give the logged rates."""
    basis, allowed = fit.shape.basis(rates.steps), rounding.allowed(rates.values)
    for peak_digits, ratio_digits in sorted(product(range(1, 8), repeat=2), key=sum):
        peak, ratio = float(f"{fit.peak:.{peak_digits}g}"), round(fit.floor / fit.peak, ratio_digits)
        if (np.abs(basis @ [peak, peak * ratio][: basis.shape[1]] - rates.values) <= allowed).all():
            break
    return peak, ratio


def _oddness(shape: _Shape, declared_total: int | None) -> tuple[bool, ...]:
    return (
        shape.fall != "constant",
        shape.fall_start != shape.warmup,
        shape.total != declared_total,
        shape.has_floor,
        shape.warmup != 0,
        shape.total % 10 != 0,
        shape.warmup % 10 != 0,
        any(shape.ramp),
    )


@dataclass(frozen=True)
class _Rounding:
    relative: float
    absolute: float

    @classmethod
    def of(cls, values: Floats) -> "_Rounding":
        """From the digits in use, as in 1.35e-05 or 0.000135. Very few digits mean round values, not coarse ones."""
        written = [f"{value:.8e}".partition("e") for value in set(values[values > 0].tolist())]
        digits = [len(mantissa.rstrip("0")) - 1 for mantissa, _, _ in written]
        last_place = min(int(exponent) - count + 1 for (_, _, exponent), count in zip(written, digits, strict=True))
        relative = max(_FLOAT32, 10.0 ** (1 - max(3, *digits)))
        return cls(relative, min(max(10.0**last_place, 1e-10 * values.max()), 0.005 * values.max()))

    def allowed(self, values: Floats) -> Floats:
        return np.maximum(values * self.relative, self.absolute)


def _fit(shape: _Shape, rates: Curve, rounding: _Rounding) -> _Fit:
    allowed = rounding.allowed(rates.values)
    basis, wanted = shape.basis(rates.steps) / allowed[:, None], rates.values / allowed
    if not (np.isfinite(basis).all() and np.isfinite(wanted).all()):
        return _Fit(shape, 0, 0, math.inf)
    weights = np.linalg.lstsq(basis, wanted, rcond=None)[0]
    peak, floor = float(weights[0]), float(weights[1]) if shape.has_floor else 0.0
    return _Fit(shape, peak, floor, float(np.abs(basis @ weights - wanted).max()) if 0 <= floor < peak else math.inf)


def _thinned(curve: Curve, most: int) -> Curve:
    """Evenly spread, and denser at the start, where a short warm-up is."""
    if len(curve) <= most:
        return curve
    spread = np.concatenate([np.linspace(1, len(curve), most * 2 // 3), np.geomspace(1, len(curve), most // 3)])
    rows = np.unique(spread.round().astype(int)) - 1
    return Curve(curve.steps[rows], curve.values[rows])


def _shapes(rates: Curve, declared_total: int | None) -> Iterator[_Shape]:
    steps, values = rates.steps, rates.values
    top = np.flatnonzero(values == values.max())
    rise = Curve(steps[: top[0]], values[: top[0]])
    fall = rates.where((steps > steps[top[-1]]) & (values > values[-1]))
    floor_reached = values[-1] == values[-2] < values.max()
    if len(fall) < 4 and values[-1] < values.max():  # the ends are needed too, though they may lie off the curve
        fall = rates.where((steps >= steps[top[-1]]) & ((values > values[-1]) | (not floor_reached)))

    def warmups(peak: float, lag: int) -> list[int]:
        if not len(rise) or rise.values[-1] <= 0:
            return [0, *([round(steps[top[0]]) - lag] if len(rise) else [])]
        by_slope = _whole(peak * (rise.steps[-1] - lag) / rise.values[-1])
        return [*by_slope, *(count + change for count in by_slope for change in (-1, 1))]

    for lag in _LAGS:
        if len(top) >= 3 and top[-1] == len(values) - 1:
            yield from (_Shape("constant", lag, count, count, 1, False) for count in warmups(values.max(), lag))
    for kind, peak, start, end in _falls(_thinned(fall, _FIT_POINTS), rates, rise, floor_reached):
        for lag in _LAGS:
            starts, totals = _whole(start - lag), [declared_total or 0, *_whole(end - lag)]
            pairs = [(count, count) for count in (0, *starts, *warmups(peak, lag))]
            if len(top) >= 2:
                pairs += product(warmups(values.max(), lag), starts)
            for (warmup, fall_start), total, has_floor in product(pairs, totals, (False, True)):
                if 0 <= warmup <= fall_start < total:
                    # These look like a plain schedule that is a step longer, unless the log starts with the run.
                    ramps = _RAMPS.get(lag, ()) if steps[0] == lag and 0 < warmup == fall_start else ()
                    plain = _Shape(kind, lag, warmup, fall_start, total, has_floor)
                    yield from (plain, *(replace(plain, ramp=ramp) for ramp in ramps))


def _whole(value: float) -> list[int]:
    return [round(value)] if abs(value) < 2**53 else []


def _falls(
    fall: Curve, rates: Curve, rise: Curve, floor_reached: bool
) -> Iterator[tuple[ScheduleKind, float, float, float]]:
    """For each kind of fall: the peak that it comes from, and the steps at which it starts and ends."""
    if len(fall) < 3:
        return
    span = fall.steps[-1] - fall.steps[0]
    along, highest = (fall.steps - fall.steps[0]) / span, rates.values.max()
    scaled = fall.values / highest
    slope, first = np.polyfit(along, scaled, 1)
    if slope < 0:
        floor = rates.values[-1] / highest if floor_reached else 0
        end = fall.steps[0] + (floor - first) / slope * span
        yield "linear", highest, fall.steps[0] + (1 - first) / slope * span, end
        for lag in _LAGS if len(rise) else ():
            # The peak lies between two entries, where the warm-up's line meets the fall's.
            climb = rise.values[-1] / highest / max(1, rise.steps[-1] - lag)
            crossing = (first - slope * fall.steps[0] / span + climb * lag) / (climb - slope / span)
            yield "linear", climb * (crossing - lag) * highest, crossing, end
    if len(fall) >= 4:
        turn = _best_turn(along, scaled)
        middle, cosine, sine = _wave(turn, along, scaled)[0]
        start = fall.steps[0] + math.atan2(sine, cosine) / turn * span
        yield "cosine", (middle + math.hypot(cosine, sine)) * highest, start, start + math.pi / turn * span


def _wave(turn: float, along: Floats, values: Floats) -> tuple[Floats, float]:
    basis = np.column_stack([np.ones(len(along)), np.cos(turn * along), np.sin(turn * along)])
    weights = np.linalg.lstsq(basis, values, rcond=None)[0]
    return weights, float(np.square(basis @ weights - values).sum())


def _best_turn(along: Floats, values: Floats) -> float:
    """The angle that the cosine goes through within the log. For a given angle the rest is linear least squares."""
    low, high = 1e-3, 1.05 * math.pi
    for _ in range(16):
        turns = np.linspace(low, high, 9)
        best = int(np.argmin([_wave(turn, along, values)[1] for turn in turns]))
        low, high = turns[max(best - 1, 0)], turns[min(best + 1, 8)]
    return (low + high) / 2
