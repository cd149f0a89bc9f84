"""Where a noisy curve began and where it ends."""

import math
from dataclasses import dataclass

from onward.report.parse.run_log import Curve
from onward.report.series import noise_of


@dataclass(frozen=True)
class Trend:
    early: float
    late: float
    doubt: float  # the standard error of either
    step: float  # the last
    points: int

    @property
    def rose(self) -> bool:
        return self.late - self.early > 4 * self.doubt

    @property
    def fell(self) -> bool:
        return self.early - self.late > 4 * self.doubt


def trend_of(curve: Curve, parts: int = 10) -> Trend | None:
    """The means of the first and the last part, since a median of rewards that are mostly 0 would hide the rest."""
    if not len(curve):
        return None
    values, count = curve.values, window_of(curve, parts)
    early, late = values[:count], values[-count:]
    noise = max(noise_of(values), late.std()) if len(values) >= 8 else 0.0
    return Trend(float(early.mean()), float(late.mean()), noise / math.sqrt(count), curve.steps[-1], len(values))


def window_of(curve: Curve, parts: int = 10) -> int:
    return max(len(curve) // parts, min(5, len(curve) // 4), 1)
