"""The first rank's threads. One chooses the next checkpoint and commits it, and the other watches the lease."""

import contextlib
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onward import console
from onward.atomic_io import FileEntry
from onward.checkpoint.manifest import MANIFEST, Checkpoint
from onward.checkpoint.run_dir import HeldFolder
from onward.checkpoint.run_record import RunRecord, read_record
from onward.errors import OnwardError
from onward.remote.fetching import files_of
from onward.remote.index import Piece, StoredCheckpoint
from onward.remote.lease import Lease
from onward.remote.progress import Heartbeat, Link, heartbeat_key
from onward.remote.run_files import RunFiles, is_same_model
from onward.remote.transfer import Damaged
from onward.remote.uploader import ANNOUNCEMENT, DAMAGE_NOTE, Abandoned, Uploader, UploadShare, pauses
from onward.settings.schema import RecordSettings

HEARTBEAT_SECONDS = 15.0
_LOG_SECONDS = 60.0  # between uploads of the logs alone


@dataclass(frozen=True)
class Offer:
    """A local checkpoint, as it was committed."""

    checkpoint: Checkpoint
    manifest: bytes
    record: RunRecord

    @property
    def files(self) -> dict[str, FileEntry]:
        return files_of(self.manifest)


@dataclass(frozen=True)
class Losses:
    """What the launch found damaged in the mirror, and must not rely on."""

    checkpoints: set[str]
    files: dict[str, int]  # the number of pieces that are whole
    final: set[str]


class Publisher(Uploader):
    def __init__(
        self, lease: Lease, held: HeldFolder, link: Link, losses: Losses, options: RecordSettings, ranks: int
    ) -> None:
        super().__init__(lease.store, lease.folder)
        self.lease, self._held, self._link, self._losses = lease, held, link, losses
        self._options, self._ranks = options, ranks
        known = {name: pieces[: losses.files.get(name)] for name, pieces in lease.index.files.items()}
        self._files = RunFiles(lease, held.path, known, self._advance)
        self._choosing = threading.Lock()
        self._offers: dict[str, Offer] = {}
        self._newest: Offer | None = None
        self._current: str | None = None
        self._owes_a_turn = False
        self._request, self._answered = (0, False), 0  # its number, and whether the launch ends
        self._logs_due = time.monotonic() + _LOG_SECONDS
        self.last_upload_seconds: float | None = None
        self.watcher = threading.Thread(target=self._watch, name="onward-lease", daemon=True)

    # The training thread calls these.

    def offer(self, offer: Offer, share: UploadShare, *, is_newest: bool) -> None:
        with self._choosing:
            if is_newest or self._newest is None:
                self._newest = offer
            self._offers[offer.checkpoint.name], self._shares[offer.checkpoint.name] = offer, share
            self._drop_superseded(spare=self._current)
        self._wake.set()

    def _drop_superseded(self, spare: str | None) -> None:
        newest = self._newest
        for name, offer in list(self._offers.items()):
            assert newest is not None
            is_wanted = offer is newest or name == spare or _is_protected(offer.checkpoint, newest.record)
            if not is_wanted or offer.record.id != newest.record.id:
                del self._offers[name]
        self.keep_only(self._offers)

    def waiting(self) -> set[str]:
        """The names of the checkpoints that are still to be uploaded, and so must stay on the disk."""
        with self._choosing:
            return set(self._offers)

    def hurry(self, *, with_checkpoints: bool = True) -> None:
        """The launch is ending, so an older checkpoint must not hold up the newest."""
        with self._choosing:
            self._owes_a_turn = False
            if not with_checkpoints:
                self._offers.clear()
            self._drop_superseded(spare=None)

    def ask(self, *, to_end: bool) -> int:
        """For a round that begins after this call. Gives its number, for `has_answered`."""
        self._request = (self._request[0] + 1, to_end)
        self.advanced_at = time.monotonic()
        self._wake.set()
        return self._request[0]

    def has_answered(self, number: int) -> bool:
        return self._answered >= number

    def whole_checkpoints(self) -> list[StoredCheckpoint]:
        return [one for one in self.lease.index.checkpoints if one.name not in self._losses.checkpoints]

    # The uploading thread.

    def idle_seconds(self) -> float:
        return max(0.0, self._logs_due - time.monotonic())

    def work(self) -> None:
        asked, is_ending = self._request
        while offer := self._choose():
            try:
                self._mirror(offer)
            finally:
                with self._choosing:
                    self._current = None
                    self._drop_superseded(spare=None)
        if is_ending:
            self._end()
            self._closed.set()
        elif time.monotonic() >= self._logs_due:
            self._commit()
        self._answered = asked

    def _choose(self) -> Offer | None:
        """The newest. A checkpoint that is kept for good gets every other turn, or it might never have one."""
        with self._choosing:
            if not self._offers or self._newest is None:
                return None
            ordered = sorted(self._offers.values(), key=lambda offer: offer.checkpoint)
            chosen = ordered[0] if self._owes_a_turn and not self._request[1] else ordered[-1]
            if self._options.load_best_model_at_end:  # a resume without the best would end on another model
                best = (self._newest.record.best_step, 0)
                chosen = next((one for one in ordered if (one.checkpoint.step, one.checkpoint.passes) == best), chosen)
            self._current = chosen.checkpoint.name
            return chosen

    def _mirror(self, offer: Offer) -> None:
        checkpoint, began = offer.checkpoint, time.monotonic()
        try:
            self._upload_data(offer)
        except Damaged as damage:
            console.warn(f"{checkpoint.name} is damaged, and is not mirrored: {damage}.")
        else:
            manifest = Piece.of(f"{self.remote_folder(checkpoint)}/{MANIFEST}", offer.manifest)
            self.store.write(manifest.key, offer.manifest)
            stored = StoredCheckpoint(
                step=checkpoint.step,
                passes=checkpoint.passes,
                manifest=manifest,
                bytes=len(offer.manifest) + sum(entry["bytes"] for entry in offer.files.values()),
                best_step=offer.record.best_step,
                kept_steps=offer.record.kept_steps,
            )
            self._commit(stored, offer.record.id)
            self.last_upload_seconds = time.monotonic() - began
            self._succeeded()
        with self._choosing:
            self._offers.pop(checkpoint.name, None)
            self._owes_a_turn = not self._owes_a_turn and any(
                one.checkpoint < checkpoint for one in self._offers.values()
            )

    def _upload_data(self, offer: Offer) -> None:
        """Returns once the store has the files of all ranks."""
        share, folder = self._shares.get(offer.checkpoint.name), self.remote_folder(offer.checkpoint)
        if share is None:
            raise Abandoned
        files, lacked = offer.files, None
        for pause in pauses():
            self._require_wanted(share)
            if self._ranks > 1:
                self.store.write(f"{self.launch_folder}/{ANNOUNCEMENT}", offer.checkpoint.name.encode())
            present = self.store.sizes(folder)
            if f"{folder}/{DAMAGE_NOTE}" in present:
                raise Damaged(self.store.read(f"{folder}/{DAMAGE_NOTE}").decode(errors="replace"))
            lacking = {name for name, entry in files.items() if present.get(f"{folder}/{name}") != entry["bytes"]}
            for name in sorted(lacking & share.files.keys()):
                self._upload(share, name)
            if not lacking - share.files.keys():
                return
            if lacking != lacked:
                self._advance()
            lacked = lacking
            self._closed.wait(pause)

    def _commit(self, added: StoredCheckpoint | None = None, of_run: str | None = None, *, ends: bool = False) -> None:
        """Makes the mirror agree with the folder, as far as its checkpoints allow."""
        record, index = self._record(), self.lease.index
        run_ids, checkpoints = index.run_ids, index.checkpoints
        if record and record.id != index.run_id:  # the first launch, or one that replaced the run
            run_ids, checkpoints = [*run_ids, record.id], []
            self._write_link(run_id=record.id)
        is_added = added is not None and record is not None and of_run == record.id
        if added and record and is_added:
            others = [one for one in checkpoints if one.name not in (added.name, *self._losses.checkpoints)]
            checkpoints = _retained([*others, added], self._options.save_total_limit, record)
        shown = self._as_mirrored(record, checkpoints) if record else None
        files = self._files.upload(shown, with_completions=added is not None or ends)
        changes = {"run_ids": run_ids, "checkpoints": checkpoints, "files": files}
        self._advance()
        if any(getattr(index, key) != value for key, value in changes.items()):
            self.lease.commit(**changes, author=self.lease.launch, is_released=ends)
        elif ends:
            self.lease.commit(is_released=True)
        if is_added:
            self._losses.checkpoints.clear()
        self._write_link(fault=None)
        if self.lease.index is not index:
            self.lease.sweep(self._unfinished())
        self._logs_due = time.monotonic() + _LOG_SECONDS

    def _record(self) -> RunRecord | None:
        with self._held.writing():  # another run's folder may have this name by now
            record = read_record(self._held.path)
        # run.json is not written again until a launch begins, so a damaged one leaves the checkpoint's.
        return record or (self._newest.record if self._newest else None)

    def _as_mirrored(self, record: RunRecord, checkpoints: Sequence[StoredCheckpoint]) -> RunRecord:
        """The record must promise nothing that the mirror lacks, or a resume would take that for a loss."""
        newest = checkpoints[-1] if checkpoints else None
        changes: dict[str, object] = {}
        if record.last_checkpoint != (newest.name if newest else None):
            changes = {"last_checkpoint": None, "best_step": None, "kept_steps": []}
            if newest:
                changes = {"last_checkpoint": newest.name, **newest.model_dump(include={"best_step", "kept_steps"})}
                changes["step"] = max(record.step, newest.step)
        if record.status == "complete" and (changes or not self._has_final(record)):
            changes["status"] = "stopped"
        return record.model_copy(update=changes)

    def _has_final(self, record: RunRecord) -> bool:
        return not self._losses.final and is_same_model(record.final, self.lease.index.final)

    def _end(self) -> None:
        record, index = self._record(), self.lease.index
        if record and record.status == "complete" and not self._has_final(record):
            try:
                self._files.publish_final(record.final)
                self._losses.final.clear()
            except Damaged as damage:
                raise OnwardError(f"{damage}.", "Run the same command, which writes it again.") from None
        elif record and record.final is None and index.final_names:  # that of a run which was replaced
            self._files.publish_final(None)
        self._files.publish_logs()
        self._commit(ends=True)

    def _unfinished(self) -> Collection[str]:
        with self._choosing:
            folders = [self.remote_folder(offer.checkpoint) for offer in self._offers.values()]
        return [*folders, heartbeat_key(self.lease.launch), f"{self.launch_folder}/{ANNOUNCEMENT}"]

    def _failed(self, error: OnwardError) -> None:
        super()._failed(error)
        with contextlib.suppress(OnwardError):
            self._write_link(fault=error.cause)

    def _succeeded(self) -> None:
        super()._succeeded()
        with contextlib.suppress(OnwardError):
            self._write_link(fault=None)

    def _write_link(self, **changes: object) -> None:
        whole = self.whole_checkpoints()
        newest = {"checkpoint": whole[-1].name if whole else None, "step": whole[-1].step if whole else None}
        link = self._link.model_copy(update=changes | newest)
        if link != self._link and not self._closed.is_set():
            with self._held.writing():
                link.write(self._held.path)
            self._link = link

    # The watching thread, which an upload of many minutes does not hold up.

    def _watch(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS) and not self.lease.is_lost:
            with contextlib.suppress(OnwardError):  # the uploads tell of an outage
                self.lease.check()
                record = read_record(self._held.path)
                beat = Heartbeat(at=time.time(), step=record.step if record else 0)
                self.store.write(heartbeat_key(self.lease.launch), beat.model_dump_json().encode())


def _is_protected(checkpoint: Checkpoint | StoredCheckpoint, *records: RunRecord | StoredCheckpoint) -> bool:
    return not checkpoint.passes and any(checkpoint.step in (one.best_step, *one.kept_steps) for one in records)


def _retained(checkpoints: Sequence[StoredCheckpoint], limit: int, record: RunRecord) -> list[StoredCheckpoint]:
    """As in the local folder. The newest one's own best stays too, since the record's may not be here yet."""
    ordered = sorted(checkpoints, key=lambda one: (one.step, one.passes))
    return [one for one in ordered if one in ordered[-limit:] or _is_protected(one, ordered[-1], record)]
