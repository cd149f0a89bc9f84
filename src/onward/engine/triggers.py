"""When things are due: by the step, and by the clock."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from onward.schedules import count_of_steps
from onward.settings.schema import RecordSettings
from onward.settings.units import parse_duration

StepInterval = Literal["epoch"] | int | float

_ENTRIES_IN_A_LONG_RUN = 1000
_LEAST_SECONDS_BETWEEN_SAVES = 600.0
_SAVING_SHARE_OF_TIME = 0.04  # the most that saves by the clock take, unless save_minutes is set
_SAVE_MARGIN = 1.5
_LEAVING_SECONDS = 2.0  # the report, and the interpreter's exit


@dataclass(frozen=True)
class Boundary:
    """The end of a step."""

    step: int
    total_steps: int
    ends_epoch: bool

    def is_due(self, interval: StepInterval) -> bool:
        if interval == "epoch":
            return self.ends_epoch
        return interval > 0 and self.step % count_of_steps(interval, self.total_steps) == 0


def logging_interval(options: RecordSettings, total_steps: int) -> StepInterval:
    if options.logging_steps is None:
        return max(1, total_steps // _ENTRIES_IN_A_LONG_RUN)
    return options.logging_steps


class Timer:
    """Keeps `save_minutes` and `time_limit`. `started` is on the clock of `time.monotonic`."""

    def __init__(self, options: RecordSettings, started: float) -> None:
        self._save_minutes = options.save_minutes
        self._deadline = started + parse_duration(options.time_limit) if options.time_limit else math.inf
        self._saved_at = self._looked_at = time.monotonic()
        self._gaps: deque[float] = deque(maxlen=64)
        self.save_seconds = 0.0  # of a save at a step's end
        self.pending_share = 0.0  # what a save within a step adds to that

    def restart(self) -> None:
        self._saved_at = self._looked_at = time.monotonic()

    @property
    def save_is_due(self) -> bool:
        if self._save_minutes is None:
            seconds = max(_LEAST_SECONDS_BETWEEN_SAVES, self.save_seconds / _SAVING_SHARE_OF_TIME)
        else:
            seconds = self._save_minutes * 60 or math.inf
        return time.monotonic() - self._saved_at >= seconds

    def is_running_out(self, upload_seconds: float = 0.0) -> bool:
        """Whether one more micro-batch, as long as the longest recent one, would leave too little time to save."""
        now = time.monotonic()
        self._gaps.append(now - self._looked_at)
        self._looked_at = now
        saving = (self.save_seconds + upload_seconds) * (1 + self.pending_share)
        return now + max(self._gaps) + _SAVE_MARGIN * saving + _LEAVING_SECONDS > self._deadline
