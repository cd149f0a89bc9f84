"""torch's allocator on CUDA. Micro-batches differ in size, so segments of fixed sizes become fragmented."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import torch

from onward import compat, console

_USERS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@contextlib.contextmanager
def capped_at(budget: int) -> Iterator[None]:
    """At the cap, torch frees its cached blocks before it reserves more."""
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(min(1.0, budget / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


@contextlib.contextmanager
def expandable_segments() -> Iterator[None]:
    """The plan allows for the little that these waste."""
    torch.cuda.empty_cache()  # of the segments that planning has left
    with contextlib.ExitStack() as exits:
        if variable := next(filter(os.environ.get, _USERS_VARIABLES), None):
            obstacle = None if "expandable_segments:True" in os.environ[variable] else f"{variable} is set"
        elif not (obstacle := _known_obstacle()):
            exits.callback(compat.set_allocator_settings, "expandable_segments:False")
            obstacle = _try_expanding()
        if obstacle:
            console.note(
                f"CUDA's allocator runs without expandable segments, since {obstacle}. "
                "It may reserve more than the predicted peak, up to the budget."
            )
        yield


def _known_obstacle() -> str | None:
    if "microsoft" in platform.release().lower():
        return "they are not reliable under WSL"
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # torch would call it all the same, and crash
        return "they need the driver's NVML library, which is missing"
    return None


def _try_expanding() -> str | None:
    compat.set_allocator_settings("expandable_segments:True")
    try:
        torch.empty(2**25, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:  # some virtual GPUs cannot map memory
        compat.set_allocator_settings("expandable_segments:False")
        return f"they fail here ({str(error).splitlines()[0]})"
    torch.cuda.empty_cache()
    return None
