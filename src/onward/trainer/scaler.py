"""Keeps what is not finite away from the weights."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

FAULTS_IN_A_ROW = 5

_FIRST_SCALE = 65536.0
_GROWTH_STEPS = 2000

Verdict = Literal["good", "back off", "fault"]


@dataclass
class LossScaler:
    """In fp16 it finds the largest loss scale that does not overflow; otherwise the scale stays 1."""

    enabled: bool
    fp16_scale: float = _FIRST_SCALE
    good_steps: int = 0
    faults: int = 0  # in a row

    @property
    def scale(self) -> float:
        return self.fp16_scale if self.enabled else 1.0

    def judge(self, loss: float, gradient_norm: float) -> Verdict:
        if math.isfinite(loss) and math.isfinite(gradient_norm):
            self.faults, self.good_steps = 0, self.good_steps + 1
            if self.enabled and self.good_steps % _GROWTH_STEPS == 0:
                self.fp16_scale *= 2
            return "good"
        self.good_steps = 0
        if math.isfinite(loss) and self.scale > 1:
            self.fp16_scale /= 2
            return "back off"
        self.faults += 1
        return "fault"

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "enabled"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fp16_scale, self.good_steps, self.faults = state["fp16_scale"], state["good_steps"], state["faults"]
