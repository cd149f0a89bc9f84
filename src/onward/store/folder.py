"""A run's folder as a whole: taking it, emptying it, and looking into it from outside."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from onward import atomic_io, console
from onward.errors import InputError
from onward.logs.writers import TRAINER_STATE, TRAINING_LOG
from onward.store.checkpoints import CHECKPOINTS, Checkpoint, list_checkpoints, list_folders
from onward.store.lock import LOCK, FolderLock, is_locked
from onward.store.record import RECORD, RunRecord, read_record

FINAL = "final"
REPORT = "report.html"
# Whichever a model folder has is written last and removed first, so that it loads whole or not at all.
MODEL_CONFIGS = ("config.json", "adapter_config.json")

_HARMLESS = ("profile", "compare", "lost+found")
_PROBE = ".probe"
_PROBE_BYTES = 4 * 2**20


class HeldFolder:
    """A folder that this process has locked, and has found able to hold checkpoints."""

    def __init__(self, path: Path, *, may_hold_other_files: bool = False) -> None:
        self.path = path
        try:
            self._created = not path.exists()
            if not self._created:
                _refuse_foreign(path, may_hold_other_files)
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(path)
            try:
                self.bytes_per_second = _try_commit_protocol(path / _PROBE)
            except BaseException:
                self._lock.release()
                raise
        except OSError as error:
            raise InputError(
                f"Cannot write checkpoints in {path}: {error.strerror or error}.",
                "Choose a writable output_dir with free space, on a file system that can rename and fsync a file.",
            ) from None

    def release(self) -> None:
        # A start that was refused leaves no empty folder behind.
        with contextlib.suppress(OSError):
            if self._created and os.listdir(self.path) == [LOCK]:
                shutil.rmtree(self.path)
        self._lock.release()


def _refuse_foreign(path: Path, may_hold_other_files: bool) -> None:
    if not path.is_dir():
        raise InputError(f"output_dir {path} is a file.", "Choose a folder.")
    if read_record(path) or list_folders(path):
        return
    names = sorted(name for name in os.listdir(path) if not name.startswith(".") and name not in _HARMLESS)
    if may_hold_other_files:
        names = [name for name in names if name in (RECORD, TRAINER_STATE, TRAINING_LOG, CHECKPOINTS)]
    if names:
        raise InputError(
            f"output_dir {path} holds something other than an onward run: {', '.join(names[:4])}.",
            "Choose a new or empty folder. onward replaces no files but its own, even with overwrite_output_dir.",
        )


def _try_commit_protocol(probe: Path) -> float:
    """Go through a save's file operations before any work depends on them. Returns the rate of writing."""
    probe.mkdir(exist_ok=True)
    try:
        began = time.perf_counter()
        atomic_io.write_file(probe / "data", [bytes(_PROBE_BYTES)])
        rate = _PROBE_BYTES / (time.perf_counter() - began)
        atomic_io.replace_file(probe / "data", b"replaced")
        return rate
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MODEL_CONFIGS)


def remove_model(folder: Path) -> None:
    for name in MODEL_CONFIGS:
        (folder / name).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


def clear_run(folder: Path) -> None:
    """Remove what a run wrote, but for run.json, by which a start after a kill still knows the folder."""
    remove_model(folder / FINAL)
    for checkpoint in list_folders(folder):
        checkpoint.remove()
    for name in (TRAINER_STATE, TRAINING_LOG, REPORT):
        (folder / name).unlink(missing_ok=True)


def inspect_run(folder: Path) -> RunRecord:
    """The record as it stands, without taking the folder. A run that was killed reads as stopped."""
    sources = [folder, *(checkpoint.path for checkpoint in reversed(list_checkpoints(folder)))]
    record = next(filter(None, map(read_record, sources)), None)
    locked = is_locked(folder)
    if record is None and locked:  # still loading its model and data
        return RunRecord(id="")
    if record is None:
        cause = f"{folder} holds no onward run: it has no {RECORD}." if folder.is_dir() else f"{folder} is no folder."
        raise InputError(cause, "Give the output_dir of a run.")
    if locked:
        record.status = "running"
    elif record.status == "running" and locked is not None:
        record.status = "stopped"
    elif record.status == "running":
        console.warn(f"The file system of {folder} has no locks, so a run that was killed still reads as running.")
    return record


def warn_if_short_of_space(folder: Path, checkpoint_bytes: int, checkpoints_kept: int) -> None:
    """Pruning follows the commit, so the disk holds one checkpoint more than is kept."""
    needed = checkpoint_bytes * (checkpoints_kept + 1)
    held = sum(map(size_of, list_folders(folder)))
    if (free := shutil.disk_usage(folder).free) < max(needed - held, checkpoint_bytes):
        console.warn(
            f"The disk of {folder} has {console.format_bytes(free)} free, but the checkpoints need about "
            f"{console.format_bytes(needed)} of space ({checkpoints_kept + 1} of "
            f"{console.format_bytes(checkpoint_bytes)}). Free some space or lower save_total_limit."
        )


def size_of(checkpoint: Checkpoint) -> int:
    try:
        return sum(path.stat().st_size for path in checkpoint.path.iterdir())
    except FileNotFoundError:  # a running job has just pruned it
        return 0
