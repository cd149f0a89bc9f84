"""The result of one of the doctor's checks."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "fault", "skipped"]
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    evidence: str = ""  # for a bug report: a traceback, or a launch's last lines
