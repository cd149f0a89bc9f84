"""`completions.jsonl`: every sample of a run. A checkpoint holds the file's length and checksum, and not the file."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onward import console
from onward.checksums import new_checksum
from onward.distributed.world import World
from onward.ledger import Ledger, set_aside
from onward.logs.completions import COMPLETIONS

_BLOCK = 2**22


class CompletionLog:
    """The first rank writes. Call `open` once the state is restored."""

    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world, self._running = folder, world, new_checksum()
        self._state: dict[str, Any] = self._state_at(0)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def open(self) -> None:
        """Cuts off what a launch that was killed wrote after its last checkpoint."""
        self._state = self._world.on_rank0(self._cut)

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._state = self._world.on_rank0(lambda: self._write(rows))

    def _state_at(self, length: int) -> dict[str, Any]:
        return {"length": length, "checksum": self._running.hexdigest()}

    def _cut(self) -> dict[str, Any]:
        path, length = self._folder / COMPLETIONS, self._state["length"]
        if length and not self._begins_as_stored(path, length):
            console.warn(f"{path} lacks the samples that the checkpoint knows of, so it starts anew.")
            set_aside(self._folder, COMPLETIONS)
            self._running, length = new_checksum(), 0
        (Ledger(self._folder).adopt if length else Ledger(self._folder).claim)(COMPLETIONS)
        with path.open("ab") as file:
            file.truncate(length)
        return self._state_at(length)

    def _begins_as_stored(self, path: Path, length: int) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            for start in range(0, length, _BLOCK):
                self._running.update(file.read(min(_BLOCK, length - start)))
        return self._state_at(length) == self._state

    def _write(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        text = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
        content = text.encode(errors="backslashreplace")
        with (self._folder / COMPLETIONS).open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # before any checkpoint can count these bytes
        self._running.update(content)
        return self._state_at(self._state["length"] + len(content))
