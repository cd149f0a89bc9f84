"""Where a run's mirror steps into the engine. `onward.remote` has the one that does something."""

from collections.abc import Collection
from pathlib import Path

from onward.checkpoint.manifest import Checkpoint
from onward.errors import OnwardError

Found = tuple[Checkpoint | None, frozenset[Checkpoint]]  # the newest whole checkpoint, and the newer, damaged ones


class Mirror:
    """That of a run which has none. All ranks call a method together, unless it says otherwise."""

    def restore(self) -> Found | None:
        """Brings the folder up to the mirror. None leaves the search for a checkpoint to the caller."""
        return None

    def provide(self, path: Path) -> None:
        """On one rank, before it reads a file of the checkpoint that it resumes from."""

    def saved(self, checkpoint: Checkpoint, own_files: Collection[str]) -> None:
        """After the commit. `own_files` are the names that this rank wrote."""

    def waiting(self) -> Collection[str]:
        """On the first rank: the names of the checkpoints that must not be pruned yet."""
        return ()

    def pruned(self) -> None:
        """After the first rank has pruned its folder."""

    def gather(self, checkpoint: Checkpoint) -> None:
        """Gives the first rank the files of this checkpoint that other machines wrote."""

    @property
    def is_lost(self) -> bool:
        """On any rank: whether it has learnt that a newer launch has the mirror."""
        return False

    def loss(self) -> OnwardError:
        """The error with which all ranks then end."""
        raise NotImplementedError

    def seconds_to_upload(self, size: int) -> float:
        """On any rank: what a stop needs after its save, for a checkpoint of that many bytes."""
        return 0.0
