"""A run's folder, as all ranks see it. The first rank holds its lock and writes what the ranks share.

With a mirror, each machine may have a folder of its own. The first of a folder's ranks then holds it.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onward import atomic_io, console
from onward.checkpoint.migration import unexpanded_folder
from onward.checkpoint.run_dir import HeldFolder
from onward.distributed.world import World
from onward.engine.mirror import Mirror
from onward.errors import InputError
from onward.ledger import Ledger

_SHARING_PATIENCE_SECONDS = 5.0  # a network file system may show a new file late


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    world: World
    bytes_per_second: float  # at which it was found to take writes
    _held: HeldFolder | None
    peers: tuple[int, ...] = (0,)  # the ranks that share this rank's folder
    mirror: Mirror = field(default_factory=Mirror)

    @property
    def is_held_here(self) -> bool:
        return self._held is not None

    @property
    def is_apart(self) -> bool:
        """Whether the ranks have several folders."""
        return len(self.peers) < self.world.size

    def in_each_folder(self, change: Callable[[Ledger], None], what: Path | None = None) -> None:
        """Makes the change once in each folder. All ranks call it."""

        def make() -> None:
            if self._held:
                with self._held.writing(what) as ledger:
                    change(ledger)

        self.world.on_all(make)

    @property
    def held(self) -> HeldFolder:
        assert self._held is not None, "only the rank that holds the folder changes it"
        return self._held


@contextlib.contextmanager
def open_run_directory(
    path: Path, world: World, *, may_hold_other_files: bool = False, may_be_apart: bool = False
) -> Iterator[RunDirectory]:
    if earlier := unexpanded_folder(path):
        console.note(f"The run is in {earlier}, where it began. Move it to {path} while it is stopped.")
        path = earlier
    with contextlib.ExitStack() as exits:

        def take(is_first: bool) -> HeldFolder | None:
            if not is_first:
                return None
            held = HeldFolder(path, may_hold_other_files=may_hold_other_files)
            exits.callback(held.release)
            return held

        held = world.on_all(lambda: take(world.is_first))
        peers = _find_peers(path, world, may_be_apart)
        held = world.on_all(lambda: held or take(world.rank == peers[0]))
        yield RunDirectory(path, world, world.gather(held.bytes_per_second if held else 0.0)[0], held, peers)


def _find_peers(folder: Path, world: World, may_be_apart: bool) -> tuple[int, ...]:
    """The ranks that have this rank's folder. Each leaves a token in its own, and looks for the others'."""
    if world.size == 1:
        return (0,)
    if len(set(world.gather(may_be_apart))) > 1:
        raise InputError("Only some of the ranks have a remote_dir.", "Start every rank with the same settings.")
    prefix = f".shared-{world.on_rank0(lambda: secrets.token_hex(8))}-"
    token = folder / f"{prefix}{world.rank}"

    def leave_token() -> None:
        if world.is_first or may_be_apart:
            with atomic_io.writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                token.touch()

    def lowest_seen() -> int:
        deadline = time.monotonic() + _SHARING_PATIENCE_SECONDS
        while True:
            names = os.listdir(folder) if folder.is_dir() else []
            seen = [int(name.removeprefix(prefix)) for name in names if name.startswith(prefix)]
            if 0 in seen or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if 0 not in seen and not may_be_apart:
            raise InputError(
                f"Rank {world.rank} does not share rank 0's output_dir: it has {folder.absolute()}.",
                "Give every rank the same folder, on a file system that all machines share, or set remote_dir.",
            )
        return min(seen, default=world.rank)

    try:
        world.on_all(leave_token)
        firsts = world.gather_from_all(lowest_seen)
    finally:
        with contextlib.suppress(OSError):
            token.unlink()
    return tuple(rank for rank, first in enumerate(firsts) if first == firsts[world.rank])
