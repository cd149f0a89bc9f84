"""Holds a running job to its plan. Nothing here touches a tensor, so it changes no bits."""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from onward import console
from onward.memory import allocator, cuda_allocator

# Resident memory grows no faster than the system can zero pages, which bounds its growth between two readings.
_FASTEST_GROWTH = 8 * 2**30  # bytes a second
_PAUSES = (0.004, 0.25)
MARGIN = 48 * 2**20
_LEAST_GAIN = 16 * 2**20
_MPS_SHARE = 1.7  # torch's own limit, as a multiple of what Metal recommends


class MemoryWatchdog:
    """Gives free pages back whenever resident memory exceeds the predicted peak.

    Under the `keep` allocator, fragmentation would otherwise add up over a run, as would the pages of the token
    cache. A thread sees every phase of every architecture, which hooks on modules would not.
    """

    def __init__(self, predicted: int, budget: int, mapped: Path) -> None:
        self._limit, self._budget, self._mapped = budget - MARGIN, budget, f"{mapped.resolve()}/"
        self._level = min(predicted, self._limit)
        self._process = psutil.Process()
        self._done, self._has_warned = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, name="onward-memory-guard", daemon=True)

    def __enter__(self) -> "MemoryWatchdog":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()

    def _resident(self) -> int:
        return self._process.memory_info().rss

    def _watch(self) -> None:
        pause = 0.0
        while not self._done.wait(pause):
            if (resident := self._resident()) > self._level:
                resident = self._give_back()
            elif self._level > self._limit:
                self._level = max(self._limit, min(self._level, resident + _LEAST_GAIN))
            pause = min(max((self._level - resident) / _FASTEST_GROWTH, _PAUSES[0]), _PAUSES[1])

    def _give_back(self) -> int:
        allocator.trim()
        if self._resident() + _LEAST_GAIN > self._level:
            _unmap_pages(self._mapped)
        resident = self._resident()
        self._level = max(self._level, resident + _LEAST_GAIN)  # what is left is in use
        if resident > self._budget and not self._has_warned:
            self._has_warned = True
            console.warn(
                f"This process holds {console.format_bytes(resident)}, past its budget of "
                f"{console.format_bytes(self._budget)}: it has more in memory than the plan counts. "
                "Lower micro_batch_tokens or memory_budget for a smaller plan."
            )
        return resident


def _unmap_pages(folder: str) -> None:
    """Of the read-only files in a folder. They stay in the system's cache, and come back when they are read."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, mode, *_, path = line.split(maxsplit=5)
        if mode == "r--s" and path.startswith(folder):
            start, stop = (int(address, 16) for address in span.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@contextlib.contextmanager
def guarding(device: str, predicted: int, budget: int, mapped: Path) -> Iterator[None]:
    """`mapped` is the folder of the token cache."""
    if device == "cuda":
        with cuda_allocator.expandable_segments(), cuda_allocator.capped_at(budget):
            yield
    elif device == "cpu":
        watchdog = MemoryWatchdog(predicted, budget, mapped) if allocator.is_adjustable() else contextlib.nullcontext()
        with allocator.bound_kernel_caches(), watchdog:
            yield
    else:
        with _holding_mps_to(budget):
            yield


@contextlib.contextmanager
def _holding_mps_to(budget: int) -> Iterator[None]:
    """Past its share a Mac swaps rather than fails. Every micro-batch has new shapes, so what MPS caches only grows."""
    before = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", _MPS_SHARE))  # torch cannot be asked
    torch.mps.set_per_process_memory_fraction(min(_MPS_SHARE, budget / torch.mps.recommended_max_memory()))
    try:
        with register_optimizer_step_post_hook(lambda *_: torch.mps.empty_cache()):
            yield
    finally:
        torch.mps.set_per_process_memory_fraction(before)
