"""Changes to a transformers model that hold only while onward calls it. At any other time the model is stock."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_ABSENT = object()


class Patches:
    """Attributes of single modules and configs, never of a class or a library, so no other model feels them."""

    def __init__(self) -> None:
        self._patches: list[tuple[dict[str, Any], str, Any]] = []

    def add(self, owner: object, name: str, value: Any) -> None:
        self._patches.append((vars(owner), name, value))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = [attributes.get(name, _ABSENT) for attributes, name, _ in self._patches]
        for attributes, name, value in self._patches:
            attributes[name] = value
        try:
            yield
        finally:
            for (attributes, name, _), earlier in zip(self._patches, before, strict=True):
                if earlier is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = earlier

    def recompute(self, blocks: Sequence[nn.Module]) -> None:
        """Activation checkpointing: each block keeps only its input, and runs again in the backward pass."""
        for block in blocks:
            self.add(block, "forward", functools.partial(self._checkpointed, block.forward))

    def _checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The backward pass comes after the model's call has ended, and must meet the same patches.
        return checkpoint(
            forward, *args, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), self.applied()), **kwargs
        )
