"""`run.json`: what a run is, and each of its starts. Every checkpoint holds a copy."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from onward.logs.writers import FORMAT_VERSION
from onward.store import files
from onward.store.checkpoints import refuse_newer_format

RECORD = "run.json"

Status = Literal["running", "stopped", "failed", "complete"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Change(BaseModel):
    old: Any
    new: Any


class Start(BaseModel):
    started: str
    ended: str | None = None
    from_step: int
    to_step: int | None = None
    outcome: str | None = None  # none while it runs, and after a kill
    promise: Literal["exact", "weaker"] = "exact"
    weaker_because: list[str] = []
    changes: dict[str, Change] = {}  # those that allow_changes accepted
    environment: dict[str, Any] = {}
    command: list[str] = []
    working_directory: str = ""


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    status: Status = "running"
    step: int = 0
    total_steps: int | None = None
    best_step: int | None = None
    kept_steps: list[int] = []
    last_checkpoint: str | None = None  # once set, a run that has lost its checkpoints is never started over
    save_seconds: float | None = None
    settings: dict[str, Any] = {}
    fingerprints: dict[str, Any] = {}
    plan: dict[str, Any] = {}
    starts: list[Start] = []

    def to_bytes(self) -> bytes:
        return files.json_bytes(self.model_dump(mode="json"))

    def write(self, folder: Path) -> None:
        files.replace_file(folder / RECORD, self.to_bytes())


def read_record(folder: Path) -> RunRecord | None:
    """Of a run or a checkpoint; None where it is missing or is no record."""
    try:
        document = json.loads((folder / RECORD).read_bytes())
        refuse_newer_format(document, folder / RECORD)
        return RunRecord.model_validate(document) if "format_version" in document else None
    except (OSError, ValueError, TypeError, RecursionError):
        return None
