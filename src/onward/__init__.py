"""onward: a trainer that stops anywhere and resumes bit for bit. These names are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.core.run import Run
    from onward.core.stream import MicroBatch
    from onward.errors import InputError, OnwardError, Stopped, TemporaryError
    from onward.launch.api import TrainResult, train
    from onward.logs.read import read_runs as read_run
    from onward.memory.tracer import MemoryTracer

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "MemoryTracer",
    "MicroBatch",
    "OnwardError",
    "Run",
    "Stopped",
    "TemporaryError",
    "TrainResult",
    "read_run",
    "train",
]

# Loaded at first use, so that the command line starts without torch.
_HOMES = {
    "InputError": "errors:InputError",
    "MemoryTracer": "memory.tracer:MemoryTracer",
    "MicroBatch": "core.stream:MicroBatch",
    "OnwardError": "errors:OnwardError",
    "Run": "core.run:Run",
    "Stopped": "errors:Stopped",
    "TemporaryError": "errors:TemporaryError",
    "TrainResult": "launch.api:TrainResult",
    "read_run": "logs.read:read_runs",
    "train": "launch.api:train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(importlib.import_module(f"onward.{module}"), attribute)
