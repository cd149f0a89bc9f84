"""A run's folder, as all ranks see it. The first rank alone holds its lock and writes what the ranks share."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward import console
from onward.checkpoint.migration import unexpanded_folder
from onward.checkpoint.run_dir import HeldFolder
from onward.distributed.world import World
from onward.errors import InputError

_SHARING_PATIENCE_SECONDS = 5.0  # a network file system may show a new file late


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    world: World
    bytes_per_second: float  # at which it was found to take writes
    _held: HeldFolder | None

    @property
    def held(self) -> HeldFolder:
        assert self._held is not None, "only the first rank changes the folder"
        return self._held


@contextlib.contextmanager
def open_run_directory(path: Path, world: World, *, may_hold_other_files: bool = False) -> Iterator[RunDirectory]:
    if earlier := unexpanded_folder(path):
        console.note(f"The run is in {earlier}, where it began. Move it to {path} while it is stopped.")
        path = earlier
    with contextlib.ExitStack() as exits:

        def take() -> HeldFolder | None:
            if not world.is_first:
                return None
            held = HeldFolder(path, may_hold_other_files=may_hold_other_files)
            exits.callback(held.release)
            return held

        held = world.on_all(take)
        _check_shared(path, world)
        yield RunDirectory(path, world, world.gather(held.bytes_per_second if held else 0.0)[0], held)


def _check_shared(folder: Path, world: World) -> None:
    if world.size == 1:
        return
    token = folder / f".shared-{world.on_rank0(lambda: secrets.token_hex(8))}"

    def look() -> None:
        deadline = time.monotonic() + _SHARING_PATIENCE_SECONDS
        while not (folder.is_dir() and token.name in os.listdir(folder)):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Rank {world.rank} does not share rank 0's output_dir: it has {folder.absolute()}.",
                    "Give every rank the same folder, on a file system that all machines share.",
                )
            time.sleep(0.1)

    world.on_rank0(token.touch)
    try:
        world.gather_from_all(look)
    finally:
        if world.is_first:
            token.unlink()
