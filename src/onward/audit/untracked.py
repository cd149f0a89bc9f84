"""Looks through an audited script's variables for state that no checkpoint holds. It only reads."""

import inspect
import math
import random
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.checkpoint.state_files import checksum_of
from onward.checkpoint.stateful import plain_state

# In the order in which an audit suspects them. The first four are state by their nature; the others may be scratch.
KINDS = OPTIMIZER, MODULE, SCHEDULER, OBJECT, GENERATOR, VALUE = (
    "optimizer",
    "module",
    "scheduler",
    "object",
    "generator",
    "value",
)

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
_MOST_ELEMENTS = 2**22  # of a loose tensor; a larger one is data, and slow to read at every step
_MOST_ITEMS = 1000


def checksum_if_storable(value: Any) -> str | None:
    try:
        return checksum_of(dict(value) if isinstance(value, Mapping) else value)
    except Exception:  # the script's objects may be anything, and looking must not end it
        return None


def script_variables() -> dict[str, Any]:
    """Of the script's own frames that led here, with the attributes of its plain objects, such as `self.optimizer`."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            found = {**frame.f_globals, **frame.f_locals, **found}
        frame = frame.f_back
    found = {name: value for name, value in found.items() if not name.startswith("__") and not _is_code(value)}
    return found | {f"{name}.{key}": item for name, value in found.items() for key, item in _attributes(value)}


def _is_code(value: Any) -> bool:
    from_onward = type(value).__module__.startswith("onward.")
    return from_onward or inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return
    for prefix, owner in value.named_modules() if isinstance(value, nn.Module) else [("", value)]:
        for key, item in getattr(owner, "__dict__", {}).items():
            is_plumbing = isinstance(owner, nn.Module) and (key == "training" or key.startswith("_"))
            if not (is_plumbing or _is_code(item)):
                yield f"{prefix}.{key}".removeprefix("."), item


def describe_untracked(
    variables: Mapping[str, Any], stepping: Sequence[torch.optim.Optimizer], tracked: Mapping[str, Any]
) -> dict[str, list[str]]:
    """For each variable that is not tracked: its kind, its type and its checksum."""
    seen = {id(value) for value in tracked.values()}
    seen |= {id(part) for value in tracked.values() if isinstance(value, nn.Module) for part in value.modules()}
    nameless = {f"number {place}": optimizer for place, optimizer in enumerate(stepping, start=1)}
    described = {}
    for name, value in {**variables, **nameless}.items():
        if id(value) in seen or (kind := _kind(value)) is None:
            continue
        if kind != VALUE:
            seen.add(id(value))
        if checksum := _checksum(name, value, kind):
            described[name] = [kind, type(value).__name__, checksum]
    return described


def _kind(value: Any) -> str | None:
    kinds = ((torch.optim.Optimizer, OPTIMIZER), (nn.Module, MODULE), (torch.optim.lr_scheduler.LRScheduler, SCHEDULER))
    for base, kind in (*kinds, (_GENERATORS, GENERATOR), ((int, float), VALUE)):
        if isinstance(value, base):
            return kind
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return OBJECT
    if isinstance(value, torch.Tensor | np.ndarray):
        return VALUE if math.prod(value.shape) <= _MOST_ELEMENTS else None
    return VALUE if isinstance(value, list | dict) and len(value) <= _MOST_ITEMS else None


def _checksum(name: str, value: Any, kind: str) -> str | None:
    try:
        if kind == SCHEDULER:  # its other counters differ, harmlessly, in one that a script rebuilds at run.step
            return checksum_of(value.last_epoch)
        return checksum_of(value if kind == VALUE else plain_state(name, value).state())
    except Exception:  # as above
        return None
