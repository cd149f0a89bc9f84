"""Something in a log that its reader should know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    step: float | None
    message: str  # with the evidence
    alarm: bool = True  # False for what is worth knowing but is not a fault
