"""A folder that holds a finished model: a run's `final/`, or the target of `onward export`."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from onward import atomic_io, console
from onward.checkpoint.run_record import FinalModel, RunRecord
from onward.errors import InputError
from onward.ledger import LEDGER, Ledger, is_within_folder, set_aside

FINAL = "final"
# Whichever a model folder has is written last and removed first, so that it loads whole or not at all.
_CONFIGS = ("config.json", "adapter_config.json")
_CARD = "README.md"
_STAGING = ".onward-partial"


def check_export_target(folder: Path) -> None:
    """The folder must be new or empty, apart from what a failed or killed export has left."""
    leftovers = {*Ledger(folder).names(), LEDGER, f".{LEDGER}{atomic_io.PARTIAL_SUFFIX}"}
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - leftovers):
        raise InputError(f"{folder} exists and is not empty.", "Give --to a new folder, or remove that one.")


@contextlib.contextmanager
def writing_model(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill. When the block ends, its files become the model in `folder`."""
    ledger, is_new = Ledger(folder), not folder.exists()
    with atomic_io.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            ledger.remove(*ledger.names())
            ledger.claim(_STAGING)
            (folder / _STAGING).mkdir()
            yield folder / _STAGING
            names = _files_in(folder / _STAGING)
            ledger.claim(*{Path(name).parts[0] for name in names})
            _move_in(folder / _STAGING, folder, names)
            ledger.remove(_STAGING)
        except BaseException:
            with contextlib.suppress(OSError):  # gives a full disk its space back
                ledger.remove(*ledger.names())
                if is_new:
                    folder.rmdir()
            raise
        ledger.release(*ledger.names())


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _move_in(staging: Path, folder: Path, names: list[str]) -> None:
    for name in sorted(names, key=lambda name: name in _CONFIGS):
        atomic_io.sync(staging / name)
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).rename(folder / name)
        atomic_io.sync((folder / name).parent)


@contextlib.contextmanager
def writing_final(ledger: Ledger, step: int, record: Callable[[FinalModel], None]) -> Iterator[Path]:
    """As `writing_model`, for a run's `final/`. `record` stores the files' checksums before they are put in place."""
    final, staging = ledger.folder / FINAL, f"{FINAL}/{_STAGING}"
    if not final.is_dir():
        set_aside(ledger.folder, FINAL)
    ledger.remove(staging)
    ledger.claim(staging)
    try:
        (final / _STAGING).mkdir(parents=True)
        yield final / _STAGING
        names = _files_in(final / _STAGING)
        for name in {*names, *_CONFIGS}:
            set_aside(ledger.folder, f"{FINAL}/{name}")
        record(FinalModel(step=step, files={name: atomic_io.describe_file(final / _STAGING / name) for name in names}))
        _move_in(final / _STAGING, final, names)
    finally:
        ledger.remove(staging)
        with contextlib.suppress(OSError):
            final.rmdir()  # only if it is empty
    if others := sorted(set(os.listdir(final)) - {Path(name).parts[0] for name in names}):
        console.note(f"{final} also holds {', '.join(others[:4])}, which onward did not write and has left as it was.")


def remove_final(run_folder: Path, written: FinalModel | None) -> None:
    """Deletes the files that are still as onward wrote them. Any that may be the user's by now is set aside."""
    files = written.files if written else {}
    for name in sorted(filter(is_within_folder, files), key=lambda name: name not in _CONFIGS):
        path, entry = run_folder / FINAL / name, files[name]
        if entry and not atomic_io.find_fault(path, entry):
            path.unlink()
        else:
            set_aside(run_folder, f"{FINAL}/{name}")
    for folder in {Path(name).parent for name in files if is_within_folder(name)} - {Path()}:
        with contextlib.suppress(OSError):
            (run_folder / FINAL / folder).rmdir()  # only if it is empty
    with contextlib.suppress(OSError):
        (run_folder / FINAL).rmdir()


def final_step(record: RunRecord) -> int:
    """The step whose model belongs in `final/` once the run has ended."""
    return record.best_step if record.best_step and record.settings.get("load_best_model_at_end") else record.step


def faults_of_final(run_folder: Path, record: RunRecord, *, by_size_only: bool = False) -> list[str]:
    final = run_folder / FINAL
    if record.final is None or record.final.step != final_step(record) or not final.is_dir():
        return [f"{final} does not hold the model of step {final_step(record)}"]
    faults = []
    for name, entry in record.final.files.items():
        if name == _CARD or not is_within_folder(name):  # the card is there to be edited
            continue
        fault = (
            atomic_io.find_fault(final / name, entry, by_size_only=by_size_only)
            if entry
            else _fault_on_opening(final / name)
        )
        if fault:
            faults.append(f"{final / name} {fault}")
    return faults


def _fault_on_opening(path: Path) -> str | None:
    """The fault of a file that has no recorded checksum, as far as opening it can tell."""
    if not path.is_file():
        return "is missing"
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except (ValueError, RecursionError, SafetensorError):
        return "is truncated or damaged"
    return None
