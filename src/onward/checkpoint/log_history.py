"""The log as checkpoints hold it: its last entries, and a checksum of the earlier ones, which all of them share."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward import atomic_io, console
from onward.checkpoint.manifest import Checkpoint
from onward.checkpoint.migration import migrate_log
from onward.checksums import new_checksum
from onward.ledger import Ledger
from onward.logs.entry import LogEntry

LOG_HISTORY = "log.json"  # in a checkpoint
EARLIER_ENTRIES = "onward-log.jsonl"  # in the run's folder, where a script may well keep a log.jsonl of its own
_LAST_ENTRIES = 20


class HistoryWriter:
    """Appends to the shared file what has grown too old for a checkpoint's own."""

    def __init__(self) -> None:
        self._count, self._bytes, self._checksum = 0, 0, new_checksum()

    def store(self, ledger: Ledger, entries: Sequence[LogEntry], needed: Sequence[LogEntry]) -> dict[str, Any]:
        """Gives the fields for the checkpoint. `needed` are entries that a resume must have even without the file."""
        count = max(0, len(entries) - _LAST_ENTRIES)
        if count > self._count:
            self._append(ledger, entries[:count])
        last = list(entries[count:])
        earlier = {"bytes": self._bytes, "xxh3_128": self._checksum.hexdigest()}
        needed = [entry for entry in needed if entry not in last]
        return {"earlier": earlier, "needed": list(map(_as_json, needed)), "entries": list(map(_as_json, last))}

    def _append(self, ledger: Ledger, entries: Sequence[LogEntry]) -> None:
        path = ledger.folder / EARLIER_ENTRIES
        if not (self._count and path.is_file() and path.stat().st_size == self._bytes):
            self._count, self._bytes, self._checksum = 0, 0, new_checksum()
        lines = "".join(json.dumps(_as_json(entry)) + "\n" for entry in entries[self._count :]).encode()
        if self._count:
            with path.open("ab") as file:
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
        else:  # what lies there may be missing, or reach past the checkpoint that this launch resumed from
            ledger.claim(EARLIER_ENTRIES)
            atomic_io.replace_file(path, lines)
        self._checksum.update(lines)
        self._count, self._bytes = len(entries), self._bytes + len(lines)


def _as_json(entry: LogEntry) -> dict[str, Any]:
    return {**vars(entry), "values": dict(entry.values)}


def read_history(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's log. It has all entries if the file of the earlier ones is still in the run's folder."""
    history = _own_history(checkpoint)
    lines = _earlier_lines(checkpoint, history)
    if lines is None:
        console.warn(f"{_describe_loss(checkpoint, history)}.")
        return history | {"entries": history["needed"] + history["entries"]}
    return history | {"entries": [*map(json.loads, lines.splitlines()), *history["entries"]]}


def history_faults(checkpoint: Checkpoint) -> list[str]:
    """Names the shared file if it lacks this checkpoint's earlier entries."""
    try:
        history = _own_history(checkpoint)
        is_whole = _earlier_lines(checkpoint, history) is not None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []  # the checkpoint was just pruned, or has damage of its own, which its manifest shows
    return [] if is_whole else [_describe_loss(checkpoint, history)]


def _own_history(checkpoint: Checkpoint) -> dict[str, Any]:
    return migrate_log(checkpoint.read_json(LOG_HISTORY), checkpoint.path)


def _shared_file(checkpoint: Checkpoint) -> Path:
    return checkpoint.path.parent.parent / EARLIER_ENTRIES


def _earlier_lines(checkpoint: Checkpoint, history: dict[str, Any]) -> bytes | None:
    """None if they are missing or damaged."""
    size, path = history["earlier"]["bytes"], _shared_file(checkpoint)
    if not size:
        return b""
    try:
        with path.open("rb") as file:
            lines = file.read(size)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise atomic_io.unreadable(path, error) from None
    return lines if new_checksum(lines).hexdigest() == history["earlier"]["xxh3_128"] else None


def _describe_loss(checkpoint: Checkpoint, history: dict[str, Any]) -> str:
    first = history["entries"][0]["values"]["step"]
    return f"{_shared_file(checkpoint)} is missing or damaged, so a resumed log lacks most entries before step {first}"
