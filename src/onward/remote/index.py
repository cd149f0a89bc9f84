"""The index says what a mirror holds and which launch may write. Each version is a new object, with the next number."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from onward import atomic_io, console
from onward.checkpoint.manifest import CHECKPOINTS, MANIFEST, Checkpoint, refuse_newer_format
from onward.checkpoint.model_folder import FINAL
from onward.checkpoint.run_record import FinalModel
from onward.checksums import new_checksum
from onward.errors import InputError
from onward.ledger import is_within_folder
from onward.logs.writers import FORMAT_VERSION
from onward.remote.store import Missing, Store

INDEX = "onward-index"
LAUNCHES = "launches"
# What the run writes and its ledger does not list: a note that makes the next plan smaller, and what W&B has.
UNLISTED_FILES = (".out-of-memory-*.json", "wandb/sent.json")

_VERSION = re.compile(rf"{INDEX}/(\d+)\.json")


def _within_folder(name: str) -> str:
    if not is_within_folder(name):
        raise ValueError("it leads out of the folder")
    return name


def is_unlisted(name: str) -> bool:
    return any(map(Path(name).match, UNLISTED_FILES))


def _plain_file(name: str) -> str:
    if not is_unlisted(name) and (name.startswith(".") or Path(name).parts[0] in (CHECKPOINTS, FINAL)):
        raise ValueError("it is not a file that a mirror holds in pieces")
    return name


Name = Annotated[str, AfterValidator(_within_folder)]


class Piece(BaseModel):
    key: Name
    entry: atomic_io.FileEntry

    @classmethod
    def of(cls, key: str, content: bytes) -> "Piece":
        return cls(key=key, entry={"bytes": len(content), "xxh3_128": new_checksum(content).hexdigest()})


class StoredCheckpoint(BaseModel):
    """It is whole. Its folder in the store is an ordinary checkpoint's."""

    step: int = Field(ge=0)
    passes: int = Field(ge=0)
    manifest: Piece
    bytes: int
    best_step: int | None  # these two as in its record
    kept_steps: list[int]

    @property
    def name(self) -> str:
        return self.at(Path()).name

    @property
    def folder(self) -> str:
        return self.manifest.key.removesuffix(f"/{MANIFEST}")

    def at(self, run_folder: Path) -> Checkpoint:
        return Checkpoint.at(run_folder, self.step, self.passes)


class Index(BaseModel):
    format_version: int = FORMAT_VERSION
    holder: str = ""  # the launch that has the lease: its number, and a random part
    is_released: bool = False
    written: float = 0.0
    author: str = ""  # the last launch that changed the run
    run_ids: list[str] = []  # the run's is the last, after those of the runs that it replaced
    checkpoints: list[StoredCheckpoint] = []  # oldest first
    files: dict[Annotated[Name, AfterValidator(_plain_file)], list[Piece]] = {}  # run.json, the logs and the like
    final: FinalModel | None = None  # once `final/` is whole
    final_names: list[Name] = []  # what may have been written there
    report: atomic_io.FileEntry | None = None

    @property
    def run_id(self) -> str | None:
        return self.run_ids[-1] if self.run_ids else None

    def to_bytes(self) -> bytes:
        body = self.model_dump(mode="json")
        return atomic_io.json_bytes({**body, "checksum": _checksum(body)})


def _checksum(body: dict[str, Any]) -> str:
    return new_checksum(atomic_io.json_bytes(body)).hexdigest()


def launch_number(launch: str) -> int:
    match = re.fullmatch(r"(\d+)-[0-9a-f]+", launch)
    return int(match[1]) if match else 0


def version_key(version: int) -> str:
    return f"{INDEX}/{version:010d}.json"


def versions(store: Store) -> list[int]:
    return sorted(int(match[1]) for match in map(_VERSION.fullmatch, store.sizes(INDEX)) if match)


def read_version(store: Store, version: int) -> Index | None:
    """None if it is damaged."""
    content = store.read(version_key(version))
    try:
        body = json.loads(content)
        refuse_newer_format(body, store.place(version_key(version)))
        return Index.model_validate(body) if body.pop("checksum") == _checksum(body) else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def read_index(store: Store) -> tuple[int, Index]:
    """The highest number, which is 0 for a new mirror, and the newest version that is whole."""
    while listed := versions(store):
        try:
            for version in reversed(listed):
                if index := read_version(store, version) or read_version(store, version):
                    return listed[-1], index
                console.warn(f"Skipping {store.place(version_key(version))}, which is damaged.")
        except Missing:
            continue  # a running job has gone on meanwhile
        raise InputError(
            f"Every version of the index in {store.place(INDEX)} is damaged.",
            f"Copy the newest checkpoint under {LAUNCHES}/ into output_dir/{CHECKPOINTS}, and give a new remote_dir.",
        )
    return 0, Index()
