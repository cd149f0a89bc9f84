"""How far a mirror is behind, from two notes: the launch's heartbeat in the store, and the link in the local folder."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onward import atomic_io, console
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.run_record import RunRecord
from onward.remote.index import LAUNCHES
from onward.remote.store import Missing, Store

LINK = ".onward-mirror.json"

_RANK_FILE = re.compile(r"(?:state|tensors)-(\d+)[.-].*")


class Heartbeat(BaseModel):
    at: float
    step: int


def heartbeat_key(launch: str) -> str:
    return f"{LAUNCHES}/{launch}/heartbeat.json"


def read_heartbeat(store: Store, launch: str) -> Heartbeat | None:
    with contextlib.suppress(Missing, ValueError):
        return Heartbeat.model_validate_json(store.read(heartbeat_key(launch)))
    return None


class Link(BaseModel):
    """In the run's folder. It tells a folder that is ahead of its mirror from one that another machine has passed."""

    address: str
    launches: list[str]  # the folder has all that these have mirrored
    run_id: str | None
    ranks: list[int] | None = None  # those whose files the folder has, where machines have folders of their own
    checkpoint: str | None = None  # the newest in the mirror
    step: int | None = None
    fault: str | None = None  # why uploads fail at present

    def write(self, folder: Path) -> None:
        atomic_io.replace_file(folder / LINK, self.model_dump_json(indent=1).encode())


def read_link(folder: Path) -> Link | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        try:
            return Link.model_validate_json((folder / LINK).read_bytes())
        except PermissionError as error:
            raise atomic_io.unreadable(folder / LINK, error) from None
    return None


def writer_of(name: str) -> int | None:
    """The rank that wrote this file of a checkpoint, or None for one that all ranks read."""
    match = _RANK_FILE.fullmatch(name)
    return int(match[1]) if match else None


def own_faults(checkpoint: Checkpoint, *, by_size_only: bool = False) -> list[str]:
    """A local checkpoint's faults, without the lack of files that other machines have."""
    faults, link = checkpoint.faults(by_size_only=by_size_only), read_link(checkpoint.path.parent.parent)
    if link is None or link.ranks is None:
        return faults
    own = {None, *link.ranks}
    return [one for one in faults if not one.endswith(" is missing") or writer_of(Path(one).name) in own]


@dataclass(frozen=True)
class Lag:
    address: str
    checkpoint: str | None  # the newest in the mirror
    step: int
    trained_step: int
    fault: str | None = None

    @property
    def steps_behind(self) -> int:
        return max(0, self.trained_step - self.step)

    def as_json(self) -> dict[str, Any]:
        shown = {key: getattr(self, key) for key in ("address", "checkpoint", "step", "steps_behind")}
        return shown | {"fault": self.fault}

    def __str__(self) -> str:
        behind = f"{console.counted(self.steps_behind, 'step')} behind" if self.steps_behind else "no step behind"
        fault = f". Uploads fail: {self.fault}" if self.fault else ""
        return f"{self.address} has {self.checkpoint or 'no checkpoint'}, and is {behind}{fault}"


def local_lag(folder: Path, record: RunRecord) -> Lag | None:
    """As the folder's last launch knew it, so the store need not be asked."""
    link = read_link(folder)
    return Lag(link.address, link.checkpoint, link.step or 0, record.step, link.fault) if link else None
