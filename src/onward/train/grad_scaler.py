"""Keeps what is not finite away from the weights."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch

FAULTS_IN_A_ROW = 5

_FIRST_SCALE = 65536.0
_GROWTH_STEPS = 2000

StepVerdict = Literal["good", "back off", "fault"]


@dataclass
class LossScaler:
    """In fp16 it finds the largest loss scale that does not overflow; otherwise the scale stays 1."""

    enabled: bool
    fp16_scale: float = _FIRST_SCALE
    good_steps: int = 0
    faults: int = 0  # in a row

    def __post_init__(self) -> None:
        self._losses: list[torch.Tensor] = []  # of this rank's micro-batches, unread: reading waits for the device
        self._were_finite = True

    @property
    def scale(self) -> float:
        return self.fp16_scale if self.enabled else 1.0

    def see(self, loss: torch.Tensor) -> None:
        self._losses.append(loss)

    @property
    def loss_is_finite(self) -> bool:
        """In this rank's micro-batches of the step so far."""
        has_fault = bool(self._losses) and bool((~torch.stack(self._losses).isfinite()).any())
        return self._were_finite and not has_fault

    def forget_step(self) -> None:
        self._losses, self._were_finite = [], True

    def judge(self, loss_is_finite: bool, gradient_norm: float) -> StepVerdict:
        if loss_is_finite and math.isfinite(gradient_norm):
            self.faults, self.good_steps = 0, self.good_steps + 1
            if self.enabled and self.good_steps % _GROWTH_STEPS == 0:
                self.fp16_scale *= 2
            return "good"
        self.good_steps = 0
        if loss_is_finite and self.scale > 1:
            self.fp16_scale /= 2
            return "back off"
        self.faults += 1
        return "fault"

    def state_dict(self) -> dict[str, Any]:
        counters = {key: value for key, value in asdict(self).items() if key != "enabled"}
        return counters | {"loss_is_finite": self.loss_is_finite}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fp16_scale, self.good_steps, self.faults = state["fp16_scale"], state["good_steps"], state["faults"]
        self._were_finite = state["loss_is_finite"]
