"""What the null GPU has counted."""

import contextlib
import ctypes
import dataclasses
import traceback
from collections import Counter
from pathlib import Path

_PROCESS = ctypes.CDLL(None)


def is_loaded():
    return hasattr(_PROCESS, "null_launches")


@dataclasses.dataclass
class Counts:
    launches: int = 0  # kernels, copies and fills, the next two included
    products: int = 0  # calls of cuBLAS
    triton: int = 0  # compiled kernels
    syncs: int = 0  # waits for the device
    waits: Counter = dataclasses.field(default_factory=Counter)  # the same, by the file and line that waited


def _read(name):
    return ctypes.c_long.in_dll(_PROCESS, f"null_{name}").value


@contextlib.contextmanager
def counting():
    """Gives `Counts`, which hold the block's figures once it has ended."""
    counts = Counts()

    @ctypes.CFUNCTYPE(None)
    def on_sync():
        frames = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
        counts.waits[f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "autograd"] += 1

    before = {name: _read(name) for name in ("launches", "products", "triton", "syncs")}
    hook = ctypes.c_void_p.in_dll(_PROCESS, "null_on_sync")
    outer, hook.value = hook.value, ctypes.cast(on_sync, ctypes.c_void_p).value
    try:
        yield counts
    finally:
        hook.value = outer
        for name, earlier in before.items():
            setattr(counts, name, _read(name) - earlier)
