"""The global generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    seed_host(seed)
    torch.manual_seed(seed)


def _accelerator() -> str | None:
    # Asking for CUDA's state would start CUDA in a job that never uses it.
    if torch.cuda.is_initialized():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def capture(*, host_only: bool = False) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if not host_only and (device := _accelerator()):
        state[device] = torch.get_device_module(device).get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device in ("cuda", "mps"):
        if device in state and torch.get_device_module(device).is_available():
            torch.get_device_module(device).set_rng_state(state[device])


@contextlib.contextmanager
def preserved(*, host_only: bool = False) -> Iterator[None]:
    state = capture(host_only=host_only)
    try:
        yield
    finally:
        restore(state)


class RandomState:
    """One rank's generators, as a Stateful."""

    def state_dict(self) -> dict[str, Any]:
        state = capture()
        version, words, gauss = state["python"]
        return {**state, "python": (version, np.array(words, dtype=np.int64), gauss)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        restore({**state, "python": (version, tuple(words.tolist()), gauss)})
