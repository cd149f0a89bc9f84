"""Where a program that drives a run, as the audit does, may step into its loop."""

import contextlib
import json
import os
import pkgutil
from collections.abc import Iterator
from typing import Any, TypeVar

from onward.checkpoint.registry import Registry
from onward.distributed.world import World
from onward.engine.dataloader import Clock, MicroBatch
from onward.engine.microbatch import BatchSplitter
from onward.settings.schema import RecordSettings

Options = TypeVar("Options", bound=RecordSettings)

# For a process that such a program starts: JSON with the `class` of the hooks, as module:name, and its `arguments`.
VARIABLE = "ONWARD_LOOP_HOOKS"


class LoopHooks:
    """The default hooks, which change nothing."""

    writes_report = True
    may_redo_steps = True  # a stop within a step may store the step's start, in place of its gradients so far

    def options(self, options: Options) -> Options:
        return options

    def split(self, split: BatchSplitter) -> BatchSplitter:
        return split

    def restores(self, name: str) -> bool:
        return True

    def before_training(self, clock: Clock, registry: Registry, total_steps: int, seed: int, world: World) -> None:
        pass

    def after_micro_batch(self, clock: Clock, micro: MicroBatch, registry: Registry) -> bool:
        """True to save and stop here. The clock has already counted the micro-batch."""
        return False


_installed: list[LoopHooks] = []


@contextlib.contextmanager
def installed(hooks: LoopHooks) -> Iterator[None]:
    _installed.append(hooks)
    try:
        yield
    finally:
        _installed.pop()


def current_hooks() -> LoopHooks:
    if _installed:
        return _installed[-1]
    if VARIABLE not in os.environ:
        return LoopHooks()
    named: dict[str, Any] = json.loads(os.environ[VARIABLE])
    hooks: LoopHooks = pkgutil.resolve_name(named["class"])(**named["arguments"])
    return hooks
