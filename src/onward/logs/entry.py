"""An entry of a run's own log."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class LogEntry:
    """`values` is an entry of `trainer_state.json`. The times are seconds of training, summed over launches."""

    values: Mapping[str, float | None]
    walltime: float
    gputime: float

    @property
    def step(self) -> int:
        return int(self.values["step"] or 0)

    @property
    def is_evaluation(self) -> bool:
        return any(key.startswith("eval_") for key in self.values)
