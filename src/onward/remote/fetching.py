"""Brings a local folder up to its mirror. Nothing here knows of ranks."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onward import atomic_io, console
from onward.atomic_io import FileEntry
from onward.checkpoint.manifest import MANIFEST, Checkpoint, list_checkpoints, list_folders, parse_manifest
from onward.checkpoint.model_folder import FINAL, remove_final
from onward.checkpoint.run_dir import REPORT
from onward.checkpoint.run_record import RECORD, RunRecord, read_record
from onward.errors import InputError
from onward.ledger import Ledger, is_within_folder, set_aside
from onward.remote.index import Index, StoredCheckpoint, is_unlisted
from onward.remote.progress import read_link
from onward.remote.run_files import CARD, is_same_model
from onward.remote.store import PARTS_AT_ONCE, Store
from onward.remote.transfer import STAGING, Damaged, download, download_pieces, read_piece


def local_record(folder: Path) -> RunRecord | None:
    places = [folder, *(one.path for one in reversed(list_checkpoints(folder)))]
    return next(filter(None, map(read_record, places)), None)


def is_ahead(folder: Path, index: Index, address: str) -> bool:
    """Whether the folder has all that the mirror has. If not, another machine has gone on, and the mirror counts."""
    record, link, has_checkpoints = local_record(folder), read_link(folder), bool(list_checkpoints(folder))
    if not index.author or (has_checkpoints and not index.checkpoints):
        return True
    if record and link and index.author in link.launches and link.run_id == record.id:
        return True
    if record and has_checkpoints and record.id not in index.run_ids:
        raise InputError(
            f"{folder} and {address} hold different runs.",
            "Give an empty output_dir to resume the mirror's run, or a new remote_dir to mirror the folder's.",
        )
    return False


def is_same_checkpoint(checkpoint: Checkpoint, stored: StoredCheckpoint | None) -> bool:
    return stored is not None and not atomic_io.find_fault(checkpoint.path / MANIFEST, stored.manifest.entry)


def retire_outdated(ledger: Ledger, index: Index) -> None:
    """For a folder that the mirror has passed. What only this folder has is set aside, if it may be of value."""
    record = local_record(ledger.folder)
    stored = {one.name: one for one in index.checkpoints}
    for checkpoint in list_folders(ledger.folder):
        if is_same_checkpoint(checkpoint, stored.get(checkpoint.name)) or not checkpoint.committed:
            continue
        is_of_run = record is not None and record.id == index.run_id
        is_kept = record is not None and checkpoint.step in record.kept_steps
        is_own = checkpoint.name_in_run in ledger.names()
        if is_own and not (is_of_run and (is_kept or checkpoint.name >= max(stored, default=""))):
            checkpoint.remove(ledger)
        else:
            set_aside(ledger.folder, checkpoint.name_in_run, "another machine has gone on without it")
            ledger.release(checkpoint.name_in_run)
    if record and not is_same_model(record.final, index.final):
        remove_final(ledger.folder, record.final)
    ledger.claim(RECORD)  # by which a launch after a kill still knows the folder
    (ledger.folder / RECORD).unlink(missing_ok=True)
    ledger.remove(*(name for name in ledger.names() if (ledger.folder / name).is_file()))


def fetch_files(store: Store, index: Index, ledger: Ledger, names: Collection[str]) -> dict[str, int]:
    """Gives the damaged ones, each with the number of its pieces that are whole."""
    ledger.claim(*(name for name in names if not is_unlisted(name)))
    with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        results = list(pool.map(lambda name: download_pieces(store, index.files[name], ledger.folder, name), names))
    damaged = {}
    for name, (whole, fault) in zip(names, results, strict=True):
        if fault:
            console.warn(f"The mirror's {name} is damaged: {fault}.")
            damaged[name] = whole
    return damaged


def fetch_results(store: Store, index: Index, ledger: Ledger, between: Callable[[], None]) -> set[str]:
    """What a complete run's folder lacks of `final/`, and the report. Gives the damaged files of the first."""
    folder, damaged = ledger.folder, set()
    files = index.final.files if index.final else {}
    for name in sorted(filter(is_within_folder, files), key=lambda name: name.endswith("config.json")):
        entry = files[name]
        if entry and not (folder / FINAL / name).exists():
            try:
                download(store, f"{FINAL}/{name}", entry, folder, f"{FINAL}/{name}", between)
            except Damaged as damage:
                console.warn(f"The mirror's model is damaged: {damage}.")
                damaged |= {name} - {CARD}
    if index.report and not (folder / REPORT).exists():
        ledger.claim(REPORT)
        try:
            download(store, REPORT, index.report, folder, REPORT, between)
        except Damaged as damage:
            console.warn(f"{damage}. `onward report --html` makes the page again.")
    return damaged


def read_stored_manifest(store: Store, stored: StoredCheckpoint) -> tuple[bytes, dict[str, FileEntry]]:
    """Its content, and the files that it lists."""
    content = read_piece(store, stored.manifest)
    return content, parse_manifest(content, store.place(stored.manifest.key))["files"]


def files_of(manifest: bytes) -> dict[str, FileEntry]:
    files: dict[str, FileEntry] = json.loads(manifest)["files"]
    return files


def prepare_checkpoint(ledger: Ledger, stored: StoredCheckpoint) -> None:
    """The files that are there already stay, and are used if they match."""
    checkpoint = stored.at(ledger.folder)
    if is_same_checkpoint(checkpoint, stored):
        ledger.adopt(checkpoint.name_in_run)
    else:
        ledger.claim(checkpoint.name_in_run)
        (checkpoint.path / MANIFEST).unlink(missing_ok=True)
    checkpoint.path.mkdir(parents=True, exist_ok=True)


def fetch_checkpoint_files(
    store: Store,
    stored: StoredCheckpoint,
    files: Iterable[tuple[str, FileEntry]],
    folder: Path,
    between: Callable[[], None] = lambda: None,
) -> list[str]:
    """Gives the first fault, after which the rest would be of no use."""
    checkpoint = stored.at(folder)
    try:
        for name, entry in files:
            download(store, f"{stored.folder}/{name}", entry, folder, f"{checkpoint.name_in_run}/{name}", between)
    except Damaged as damage:
        return [str(damage)]
    return []


def commit_checkpoint(checkpoint: Checkpoint, manifest: bytes) -> None:
    atomic_io.sync(checkpoint.path)
    atomic_io.replace_file(checkpoint.path / MANIFEST, manifest)


def fetch_whole(store: Store, stored: StoredCheckpoint, ledger: Ledger, between: Callable[[], None]) -> list[str]:
    """All of a checkpoint, by this one process. Gives its faults."""
    try:
        manifest, files = read_stored_manifest(store, stored)
    except Damaged as damage:
        return [str(damage)]
    prepare_checkpoint(ledger, stored)
    faults = fetch_checkpoint_files(store, stored, files.items(), ledger.folder, between)
    if not faults:
        commit_checkpoint(stored.at(ledger.folder), manifest)
    return faults


def clear_staging(folder: Path) -> None:
    shutil.rmtree(folder / STAGING, ignore_errors=True)
