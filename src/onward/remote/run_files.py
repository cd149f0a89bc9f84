"""Uploads what lies beside the checkpoints: the record and the logs, and at the end `final/` and the report."""

import itertools
from collections.abc import Callable
from pathlib import Path

from onward import atomic_io
from onward.checkpoint.manifest import CHECKPOINTS
from onward.checkpoint.model_folder import FINAL
from onward.checkpoint.run_dir import LOGS, REPORT
from onward.checkpoint.run_record import RECORD, FinalModel, RunRecord
from onward.ledger import Ledger
from onward.logs.completions import COMPLETIONS
from onward.remote.index import UNLISTED_FILES, Piece
from onward.remote.lease import Lease
from onward.remote.store import PART_BYTES
from onward.remote.transfer import Damaged, read_blocks, upload

CARD = "README.md"  # which the user may edit, so that it need not match its checksum
_PIECE_BYTES = PART_BYTES


class RunFiles:
    """A file is stored in pieces, so that one which grows costs only its last. `between` may raise."""

    def __init__(self, lease: Lease, folder: Path, known: dict[str, list[Piece]], between: Callable[[], None]) -> None:
        self._lease, self._store, self._folder, self._between = lease, lease.store, folder, between
        self._known = known  # pieces that the store has
        self._seen: dict[str, tuple[int, int, int]] = {}  # each file as it was when they were made
        self._numbers = itertools.count(1)  # no key is used twice, since a deletion may arrive late

    def upload(self, record: RunRecord | None, *, with_completions: bool) -> dict[str, list[Piece]]:
        """The completions can be gigabytes, and a resume needs them only up to its checkpoint."""
        files = {}
        for name in self._names():
            try:
                if name != COMPLETIONS or with_completions:
                    self._upload_if_changed(name)
            except (FileNotFoundError, Damaged):  # a resume has just removed it
                continue
            except OSError as error:
                raise atomic_io.unreadable(self._folder / name, error) from None
            if name in self._known:
                files[name] = self._known[name]
        if record:
            files[RECORD] = [self._piece(RECORD, 0, record.to_bytes())]
        self._known = dict(files)
        return files

    def _names(self) -> list[str]:
        listed = Ledger(self._folder).names() - {RECORD, REPORT}
        names = [name for name in listed if Path(name).parts[0] not in (CHECKPOINTS, FINAL) and name[0] != "."]
        unlisted = (path for pattern in UNLISTED_FILES for path in self._folder.glob(pattern))
        names += [str(path.relative_to(self._folder)) for path in unlisted]
        return sorted(name for name in names if (self._folder / name).is_file())

    def _upload_if_changed(self, name: str) -> None:
        found = (self._folder / name).stat()
        state = (found.st_ino, found.st_size, found.st_mtime_ns)
        if name not in self._known or self._seen.get(name) != state:
            blocks = enumerate(read_blocks(self._folder / name, _PIECE_BYTES))
            self._known[name] = [self._piece(name, place, block) for place, block in blocks]
            self._seen[name] = state

    def _piece(self, name: str, place: int, content: bytes) -> Piece:
        self._between()
        piece = Piece.of(f"{self._lease.folder}/files/{name}.{next(self._numbers)}", content)
        for known in self._known.get(name, [])[place : place + 1]:
            if known.entry == piece.entry:
                return known
        self._store.write(piece.key, content)
        return piece

    def publish_final(self, final: FinalModel | None) -> None:
        """Under plain names, for any tool to fetch. The config goes first and comes last, as in a local folder."""
        names = sorted(final.files if final else (), key=lambda name: name in ("config.json", "adapter_config.json"))
        old = self._lease.index.final_names
        self._lease.commit(final=None, final_names=sorted({*old, *names}))
        present = self._store.sizes(FINAL) if old else {}
        for name in sorted(old, key=lambda name: not name.endswith("config.json")):
            if f"{FINAL}/{name}" in present:
                self._lease.check()
                self._store.delete([f"{FINAL}/{name}"])
        files: dict[str, atomic_io.FileEntry | None] = {}
        for name in names:
            recorded = final.files[name] if final and name != CARD else None
            if recorded or (self._folder / FINAL / name).is_file():
                files[name] = self._publish(f"{FINAL}/{name}", recorded)
        whole = FinalModel(step=final.step, files=files) if final else None
        self._lease.commit(final=whole, final_names=names)

    def publish_logs(self) -> None:
        """Plain copies for people. A resume reads the logs from their pieces."""
        names = sorted(Ledger(self._folder).names() & {*LOGS, REPORT})
        entries = {name: self._publish(name, None) for name in names if (self._folder / name).is_file()}
        if entries.get(REPORT) != self._lease.index.report:
            self._lease.commit(report=entries.get(REPORT))

    def _publish(self, name: str, entry: atomic_io.FileEntry | None) -> atomic_io.FileEntry:
        """These names are not the launch's own, so the lease is checked just before the object appears."""
        entry = entry or atomic_io.describe_file(self._folder / name)
        upload(self._store, self._folder / name, name, entry, self._between, self._lease.check)
        return entry


def is_same_model(one: FinalModel | None, other: FinalModel | None) -> bool:
    """A run of an old format has no checksums of its model."""
    if one is None or other is None or one.step != other.step:
        return False
    return all(name == CARD or entry in (None, other.files.get(name)) for name, entry in one.files.items())
