"""Checkpoint folders. The manifest is the commit: it is written last and removed first."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward import atomic_io
from onward.atomic_io import FileEntry
from onward.checksums import new_checksum
from onward.errors import InputError, OnwardError
from onward.ledger import Ledger
from onward.logs.writers import FORMAT_VERSION

MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"

_NAME = re.compile(r"step-(\d{8,})(?:\.(\d{4,}))?")
_OWN_FILE = re.compile(
    r"state-\d+\.json|tensors-\d+-\d+\.safetensors|(tensors|log|run)\.json|\.manifest\.json\.partial"
)
_FILE_NAME = re.compile(r"\w[\w.-]*")


class DamagedCheckpoint(OnwardError):
    pass


def refuse_newer_format(document: Any, path: Path | str) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than this onward reads ({FORMAT_VERSION}).",
            "Upgrade onward. Nothing was changed.",
        )


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    passes: int  # the micro-batches done of the next step
    path: Path

    @classmethod
    def at(cls, run_folder: Path, step: int, passes: int = 0) -> "Checkpoint":
        name = f"step-{step:08d}.{passes:04d}" if passes else f"step-{step:08d}"
        return cls(step, passes, run_folder / CHECKPOINTS / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def committed(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @property
    def name_in_run(self) -> str:
        return f"{CHECKPOINTS}/{self.name}"

    def begin(self, ledger: Ledger) -> None:
        """Make a fresh folder, in place of any that a kill or damage left under this name."""
        self.remove(ledger)
        ledger.claim(self.name_in_run)
        self.path.mkdir(parents=True)

    def commit(self, entries: Mapping[str, FileEntry], ranks: int) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "passes": self.passes,
            "ranks": ranks,
            "files": dict(sorted(entries.items())),
        }
        atomic_io.sync(self.path)
        atomic_io.replace_file(self.path / MANIFEST, _sealed(manifest))
        atomic_io.sync(self.path.parent)

    def remove(self, ledger: Ledger) -> None:
        """Removes it only if the run wrote it. Files that the user has put beside the checkpoint's own stay."""
        if self.name_in_run not in ledger.names():
            return
        # A link leads to a copy that the user has made.
        if self.path.is_dir() and not self.path.is_symlink():
            if self.committed:
                (self.path / MANIFEST).unlink()
                atomic_io.sync(self.path)
            for path in self.path.iterdir():
                if _OWN_FILE.fullmatch(path.name):
                    _delete(path)
            if any(path.name.startswith(".nfs") for path in self.path.iterdir()):
                return  # NFS keeps a file that is still open under such a name, so the next save tries again
            if not os.listdir(self.path):
                self.path.rmdir()
        ledger.release(self.name_in_run)

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path)

    def read_json(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def faults(self, share: int = 0, shares: int = 1, *, by_size_only: bool = False) -> list[str]:
        """What is wrong, file by file. Ranks divide the reading between them by `share`."""
        try:
            manifest = self.manifest()
        except DamagedCheckpoint as error:
            return [error.cause]
        if (manifest["step"], manifest["passes"]) != (self.step, self.passes):
            return [f"{self.path} was renamed: it holds step {manifest['step']}"]
        faults = []
        for name, entry in list(manifest["files"].items())[share::shares]:
            if fault := atomic_io.find_fault(self.path / name, entry, by_size_only=by_size_only):
                faults.append(f"{self.path / name} {fault}")
        return faults


def _delete(path: Path) -> None:
    # Colab's Drive keeps a deleted file in its bin, where it counts against the quota for 30 days.
    if "COLAB_RELEASE_TAG" in os.environ and not path.is_symlink() and path.stat().st_nlink == 1:
        os.truncate(path, 0)
    path.unlink()


def _sealed(manifest: Mapping[str, Any]) -> bytes:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return atomic_io.json_bytes({**body, "checksum": new_checksum(atomic_io.json_bytes(body)).hexdigest()})


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        return parse_manifest(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(f"{path} is missing") from None
    except OSError as error:
        raise atomic_io.unreadable(path, error) from None


def parse_manifest(content: bytes, path: Path | str) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedCheckpoint(f"{path} is not valid JSON") from None
    refuse_newer_format(manifest, path)
    if not isinstance(manifest, dict) or _sealed(manifest) != content:
        raise DamagedCheckpoint(f"{path} does not match its own checksum")
    if not all(_FILE_NAME.fullmatch(name) for name in manifest["files"]):
        raise DamagedCheckpoint(f"{path} names a file outside its folder")
    return manifest


def list_folders(run_folder: Path) -> list[Checkpoint]:
    """Oldest first, by the step in the name and never by a file's time. Unfinished folders are among them."""
    folder = run_folder / CHECKPOINTS
    matches = [(_NAME.fullmatch(path.name), path) for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(Checkpoint(int(match[1]), int(match[2] or 0), path) for match, path in matches if match)


def list_checkpoints(run_folder: Path) -> list[Checkpoint]:
    return [checkpoint for checkpoint in list_folders(run_folder) if checkpoint.committed]


def open_checkpoint(path: Path) -> Checkpoint:
    """A checkpoint folder under any name, as after a copy."""
    manifest = read_manifest(path)
    return Checkpoint(manifest["step"], manifest["passes"], path)


def itself_as_checkpoint(folder: Path) -> list[Checkpoint]:
    """For a command that was given one checkpoint in place of a run. It may be damaged."""
    try:
        return [open_checkpoint(folder)] if (folder / MANIFEST).is_file() else []
    except DamagedCheckpoint:
        return [Checkpoint(0, 0, folder)]


def prune(
    ledger: Ledger,
    newest: Checkpoint,
    limit: int,
    protected: Callable[[Checkpoint], bool],
    damaged: Collection[Checkpoint] = (),
) -> None:
    """Keep `limit` good checkpoints up to the one just written. A damaged one never takes the place of a good one."""
    own = ledger.names()
    folders = [held for held in list_folders(ledger.folder) if held.name_in_run in own]
    good = [held for held in folders if held.committed and held <= newest and held not in damaged]
    kept = {*good[-limit:], *filter(protected, good)}
    for checkpoint in folders:
        if checkpoint not in kept:
            checkpoint.remove(ledger)
