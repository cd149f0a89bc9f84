"""Learning rates as plain functions of the step, so that a schedule has no state to lose."""

import math
from dataclasses import dataclass
from typing import Literal

ScheduleKind = Literal["cosine", "linear", "constant", "wsd"]


def count_of_steps(count: float, total_steps: int) -> int:
    """A count below 1 is a fraction of the run, rounded up as transformers does."""
    return math.ceil(round(count * total_steps, 9)) if count < 1 else int(count)


@dataclass(frozen=True)
class Schedule:
    kind: ScheduleKind
    peak: float
    total_steps: int
    warmup_steps: int = 0
    min_ratio: float = 0.0
    decay_steps: int = 0  # of `wsd`, which holds the peak until then and falls along a cosine

    def learning_rate(self, updates_done: int) -> float:
        """The learning rate of the next update: step s uses `learning_rate(s - 1)`."""
        if updates_done < self.warmup_steps:
            return self.peak * updates_done / self.warmup_steps
        if self.kind == "constant":
            return self.peak
        decay_start = self.warmup_steps
        if self.kind == "wsd":
            decay_start = max(decay_start, self.total_steps - self.decay_steps)
        progress = min(1.0, max(0, updates_done - decay_start) / max(1, self.total_steps - decay_start))
        height = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * height)
