"""A run's folder as a whole: taking it, emptying it, and looking into it from outside."""

import contextlib
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from onward import atomic_io, console
from onward.checkpoint.lock import LOCK, FolderLock, FolderLost, is_locked
from onward.checkpoint.log_history import EARLIER_ENTRIES, history_faults
from onward.checkpoint.manifest import CHECKPOINTS, MANIFEST, Checkpoint, list_checkpoints, list_folders
from onward.checkpoint.model_folder import FINAL, faults_of_final, remove_final
from onward.checkpoint.run_record import RECORD, FinalModel, RunRecord, read_record
from onward.errors import InputError, TemporaryError
from onward.ledger import Ledger, set_aside
from onward.logs.completions import COMPLETIONS
from onward.logs.replies import remove_replies
from onward.logs.writers import TRAINER_STATE, TRAINING_LOG, read_log_history

REPORT = "report.html"
REFERENCE_SCORES = "reference_scores.jsonl"  # written before run.json, and kept while it is of the same reference
LOGS = (TRAINER_STATE, TRAINING_LOG)

_HARMLESS = ("profile", "compare", "lost+found", REFERENCE_SCORES)
_PROBE = ".onward-probe"
_PROBE_BYTES = 4 * 2**20


class HeldFolder:
    """A folder that this process has locked, and has found able to hold checkpoints."""

    def __init__(self, path: Path, *, may_hold_other_files: bool = False) -> None:
        self.path, self.ledger = path, Ledger(path)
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
            cause = f"Cannot write checkpoints in {path}: {error.strerror or error}."
            if error.errno in atomic_io.OUTAGES:
                raise TemporaryError(cause, "Run the same command again once the file system answers.") from None
            raise InputError(
                cause,
                "Choose a writable output_dir with free space, on a file system that can rename and fsync a file.",
            ) from None

    @contextlib.contextmanager
    def writing(self, what: Path | None = None) -> Iterator[Ledger]:
        """Every change to the folder happens within this, which first makes sure that it is still the same folder."""
        with atomic_io.writing(what or self.path):
            self._lock.check_held()
            yield self.ledger

    def adopt(self, run_ids: Collection[str]) -> None:
        """Enter into the ledger what the run's other records show to be its own, as after a copy without the ledger."""
        with self.writing() as ledger:
            recorded = ledger.names()
            unlisted = [one for one in list_checkpoints(self.path) if one.name_in_run not in recorded]
            records = {one.name_in_run: read_record(one.path) for one in unlisted}
            names = [name for name, record in records.items() if record and record.id in run_ids]
            if not recorded and read_record(self.path):
                names += [RECORD, *LOGS, *([EARLIER_ENTRIES] if (self.path / EARLIER_ENTRIES).exists() else [])]
            ledger.adopt(*names)
            ledger.claim(RECORD, *LOGS)

    def clear(self, final: FinalModel | None) -> None:
        """Removes what the run wrote, except run.json, by which a launch after a kill still knows the folder."""
        with self.writing() as ledger:
            remove_final(self.path, final)
            for checkpoint in list_folders(self.path):
                checkpoint.remove(ledger)
                if checkpoint.committed:  # the new run would take it for its own
                    set_aside(self.path, checkpoint.name_in_run)
            ledger.remove(*LOGS, EARLIER_ENTRIES, REPORT, COMPLETIONS)
            remove_replies(self.path)
            ledger.claim(*LOGS)
            events = Ledger(self.path / "tensorboard")
            events.remove(*events.names())

    def release(self) -> None:
        # A launch that was refused leaves no empty folder behind.
        with contextlib.suppress(OSError, FolderLost):
            self._lock.check_held()
            if self._created and os.listdir(self.path) == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()
        self._lock.release()


def _refuse_foreign(path: Path, may_hold_other_files: bool) -> None:
    if not path.is_dir():
        raise InputError(f"output_dir {path} is a file.", "Choose a folder.")
    if read_record(path) or list_checkpoints(path) or RECORD in Ledger(path).names():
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
    """Go through a save's file operations before any work depends on them. Returns the bytes written a second."""
    try:
        began = time.perf_counter()
        atomic_io.write_file(probe, [bytes(_PROBE_BYTES)])
        rate = _PROBE_BYTES / (time.perf_counter() - began)
        atomic_io.replace_file(probe, b"replaced")
        return rate
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


def refuse_own_outputs(folder: Path, read: Mapping[str, Iterable[Path]]) -> None:
    """A job must not read what it will replace. `read` has the files and folders that each setting leads to."""
    replaced = [(folder / name).resolve() for name in (FINAL, CHECKPOINTS, RECORD, *LOGS, EARLIER_ENTRIES, REPORT)]
    for key, paths in read.items():
        for path in paths:
            linked = [child for child in path.iterdir() if child.is_symlink()] if path.is_dir() else []
            if any(one.resolve().is_relative_to(place) for one in (path, *linked) for place in replaced):
                raise InputError(
                    f"{key}: {path} is part of the run in {folder}, so this job would delete what it reads.",
                    "Choose another output_dir, or copy it out of that folder first.",
                )


def find_losses(folder: Path, record: RunRecord, *, by_size_only: bool = False) -> list[str]:
    """What `record` lists but `folder` lacks. For a running job, read the record before calling this."""
    if (folder / MANIFEST).exists():  # it is one checkpoint
        return []
    faults = faults_of_results(folder, record, by_size_only=by_size_only) if record.status == "complete" else []
    last, checkpoints = record.last_checkpoint, list_checkpoints(folder)
    if last and not any(checkpoint.name >= last for checkpoint in checkpoints):
        faults.append(f"the run had reached {last}, but {folder / CHECKPOINTS / last / MANIFEST} is missing")
    if checkpoints:
        faults += history_faults(checkpoints[-1])
    return faults


def faults_of_results(folder: Path, record: RunRecord, *, by_size_only: bool = False) -> list[str]:
    """What a complete run lacks of its logs and its model."""
    faults = [f"{folder / name} is missing" for name in LOGS if not (folder / name).is_file()]
    try:
        read_log_history(folder)
    except (ValueError, KeyError, TypeError):
        faults.append(f"{folder / TRAINER_STATE} is damaged")
    if record.origins:  # a custom loop writes no model
        faults += faults_of_final(folder, record, by_size_only=by_size_only)
    return faults


def inspect_run(folder: Path) -> RunRecord:
    """The record as it stands, without taking the folder. A run that was killed reads as stopped."""
    sources = [folder, *(checkpoint.path for checkpoint in reversed(list_checkpoints(folder)))]
    record = next(filter(None, map(read_record, sources)), None)
    locked = is_locked(folder)
    if record is None and locked:  # still loading its model and data
        return RunRecord(id="")
    if record is None:
        cause = f"holds no onward run: it has no {RECORD}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {cause}.", "Give the output_dir of a run.")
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
