"""Gives tracked objects their state from the checkpoint that a launch resumes from."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onward.checkpoint.registry import Registry
from onward.checkpoint.state_files import CheckpointReader
from onward.checkpoint.stateful import OptimizerState
from onward.errors import InputError


@dataclass(frozen=True)
class Restorer:
    reader: CheckpointReader
    registry: Registry
    may_differ: Collection[str]  # names that may be only in the checkpoint, or only tracked
    is_wanted: Callable[[str], bool]

    def restore(self, name: str) -> None:
        if not self.is_wanted(name):
            return
        if name in self.reader.trees:
            self.registry.parts[name].restore(self.reader, name)
        elif name not in self.may_differ:
            raise InputError(
                f"{self.reader.checkpoint.path} has no state for {name}, which is tracked now.",
                f"Track what the first launch tracked, or put {name} in allow_changes to start it afresh.",
            )

    def restore_tracked(self, names: Iterable[str], objects: Mapping[str, Any]) -> None:
        """Restores `objects`. Where one is a scheduler, its optimizer gets its learning rates back once more."""
        for name in names:
            self.restore(name)
        scheduled = {id(getattr(value, "optimizer", None)) for value in objects.values()}
        for name, part in self.registry.parts.items():
            is_earlier = name not in objects and name in self.reader.trees
            if is_earlier and isinstance(part, OptimizerState) and id(part.optimizer) in scheduled:
                part.restore_groups(self.reader, name)

    def refuse_untracked(self, outdated: Collection[str]) -> None:
        if left_out := sorted(set(self.reader.trees) - {*self.registry.parts, *self.may_differ, *outdated}):
            raise InputError(
                f"{self.reader.checkpoint.path} holds state for {', '.join(left_out)}, which is not tracked now.",
                "Track it before run.batches, or put its name in allow_changes to drop it.",
            )
