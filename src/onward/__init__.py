"""onward: a trainer that stops anywhere and resumes bit for bit. These names are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.engine.dataloader import MicroBatch
    from onward.engine.run import Run
    from onward.errors import InputError, OnwardError, Stopped, TemporaryError
    from onward.inference.api import LoadedModel, evaluate, generate, load_model
    from onward.memory.tracer import MemoryTracer
    from onward.report.parse.read import read_runs as read_run
    from onward.train.api import TrainResult, train

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "LoadedModel",
    "MemoryTracer",
    "MicroBatch",
    "OnwardError",
    "Run",
    "Stopped",
    "TemporaryError",
    "TrainResult",
    "evaluate",
    "generate",
    "load_model",
    "read_run",
    "train",
]

# Loaded at first use, so that the command line starts without torch.
_HOMES = {
    "InputError": "errors:InputError",
    "LoadedModel": "inference.api:LoadedModel",
    "MemoryTracer": "memory.tracer:MemoryTracer",
    "MicroBatch": "engine.dataloader:MicroBatch",
    "OnwardError": "errors:OnwardError",
    "Run": "engine.run:Run",
    "Stopped": "errors:Stopped",
    "TemporaryError": "errors:TemporaryError",
    "TrainResult": "train.api:TrainResult",
    "evaluate": "inference.api:evaluate",
    "generate": "inference.api:generate",
    "load_model": "inference.api:load_model",
    "read_run": "report.parse.read:read_runs",
    "train": "train.api:train",
}

# Python sets `onward.train` to the package of that name when it first loads it. The public name is the function.
importlib.import_module("onward.train")
del globals()["train"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(importlib.import_module(f"onward.{module}"), attribute)
