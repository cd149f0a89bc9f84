"""glibc's malloc, which decides how much of a CPU step goes to page faults, and how much freed memory stays."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from typing import Literal

from onward.variables import with_default_variables

# keep: freed blocks stay with the process for reuse. release: large ones go back to the system at once.
Allocator = Literal["keep", "release", "system"]

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_VARIABLES = {
    _TRIM_THRESHOLD: "MALLOC_TRIM_THRESHOLD_",
    _MMAP_THRESHOLD: "MALLOC_MMAP_THRESHOLD_",
    _MMAP_MAX: "MALLOC_MMAP_MAX_",
}
_LARGEST_SETTING = 2**31 - 1
_DEFAULT_MMAP_MAX = 65536
_SETTINGS = {
    "keep": {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1},
    "release": {_MMAP_MAX: _DEFAULT_MMAP_MAX, _MMAP_THRESHOLD: 256 * 2**10, _TRIM_THRESHOLD: 256 * 2**10},
    # Where glibc's own sliding thresholds end up; once set by hand, they cannot be made to slide again.
    "system": {_MMAP_MAX: _DEFAULT_MMAP_MAX, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20},
}


# oneDNN keeps a kernel for each shape, by default 1,024 in each of two caches, and micro-batches differ in length.
# This many cover the shapes that every block of a micro-batch needs again: attention takes six for each shape of
# segment, and 16 preference pairs have about 26. With too few, every block builds them all anew.
CACHED_KERNELS = 256
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": CACHED_KERNELS, "LRU_CACHE_CAPACITY": 1}

_in_force: list[Allocator] = ["system"]  # the innermost last


@functools.cache
def is_adjustable() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextlib.contextmanager
def bound_kernel_caches() -> Iterator[None]:
    """oneDNN reads these variables when it first needs each cache, so they are set for as long as onward computes."""
    with with_default_variables({name: str(capacity) for name, capacity in _KERNEL_CACHES.items()}):
        yield


def trim() -> None:
    """Give the heap's free pages back to the system."""
    if is_adjustable():
        ctypes.CDLL(None).malloc_trim(0)


def _users_settings() -> dict[int, int]:
    """glibc cannot be asked for its settings, but it took them from these variables."""
    given = {parameter: os.environ.get(name, "") for parameter, name in _VARIABLES.items()}
    return {parameter: min(int(text), _LARGEST_SETTING) for parameter, text in given.items() if text.isdecimal()}


def set_allocator(allocator: Allocator) -> None:
    libc = ctypes.CDLL(None)
    settings = _SETTINGS[allocator] | (_users_settings() if allocator == "system" else {})
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
    trim()


@contextlib.contextmanager
def using_allocator(allocator: Allocator) -> Iterator[None]:
    if allocator == "system" or not is_adjustable():
        yield
        return
    _in_force.append(allocator)
    set_allocator(allocator)
    try:
        yield
    finally:
        _in_force.pop()
        set_allocator(_in_force[-1])
