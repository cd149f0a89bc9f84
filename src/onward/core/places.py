"""Where a start carries on from. All ranks ask together, and divide the reading between them."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from onward import console
from onward.core.world import World
from onward.errors import InputError, OnwardError
from onward.store.checkpoints import MANIFEST, Checkpoint, list_checkpoints, open_checkpoint

_SHARING_PATIENCE_SECONDS = 5.0  # a network file system may show a new file late


def check_shared(folder: Path, world: World) -> None:
    if world.size == 1:
        return
    token = folder / f".shared-{world.first(lambda: secrets.token_hex(8))}"

    def look() -> None:
        deadline = time.monotonic() + _SHARING_PATIENCE_SECONDS
        while not (folder.is_dir() and token.name in os.listdir(folder)):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Rank {world.rank} does not share rank 0's output_dir: it has {folder.absolute()}.",
                    "Give every rank the same folder, on a file system that all machines share.",
                )
            time.sleep(0.1)

    world.first(token.touch)
    try:
        world.each(look)
    finally:
        if world.is_first:
            token.unlink()


def newest_whole(folders: Sequence[Checkpoint], world: World) -> tuple[Checkpoint | None, set[Checkpoint]]:
    """With the damaged ones that are newer."""
    damaged = set()
    for checkpoint in reversed(folders):
        if not world.first(lambda: checkpoint.committed):  # noqa: B023
            console.note(f"Passing over {checkpoint.path}: it is unfinished, with no {MANIFEST}.")
        elif faults := _faults(checkpoint, world):
            console.warn(f"Passing over the damaged checkpoint {checkpoint.name}: {'; '.join(faults)}.")
            damaged.add(checkpoint)
        else:
            return checkpoint, damaged
    return None, damaged


def branch_point(path: Path, own_folder: Path, world: World) -> Checkpoint:
    """`path` is another run's checkpoint, or that run, which stands for its newest."""
    checkpoint = world.first(lambda: _checkpoint_at(path))
    if checkpoint.path.resolve().parent.parent == own_folder.resolve():
        raise InputError(
            f"resume_from_checkpoint names a checkpoint of this same run, {own_folder}.",
            "Leave it out to carry on from the newest one, or give a new output_dir to branch from it.",
        )
    if faults := _faults(checkpoint, world):
        raise InputError(f"Cannot branch from {path}: {'; '.join(faults)}.", "Choose an earlier checkpoint.")
    return checkpoint


def _faults(checkpoint: Checkpoint, world: World) -> list[str]:
    shares = world.each(lambda: checkpoint.faults(world.rank, world.size))
    return list(dict.fromkeys(fault for share in shares for fault in share))


def _checkpoint_at(path: Path) -> Checkpoint:
    if (path / MANIFEST).is_file():
        try:
            return open_checkpoint(path)
        except OnwardError as error:
            raise InputError(f"Cannot branch from {path}: {error.cause}.", error.remedy) from None
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise InputError(
        f"resume_from_checkpoint: {path} is no onward checkpoint, as it has no {MANIFEST}.",
        "Give a folder such as runs/a/checkpoints/step-00000100. To carry on the same run, just repeat its command.",
    )
