"""Changes to a transformers model that hold only while onward calls it. At any other time the model is stock."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from onward.models.offload import offloading

_ABSENT = object()


class Patches:
    """Attributes of single modules and configs, never of a class or a library, so no other model feels them."""

    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}

    def add(self, owner: object, name: str, value: Any) -> None:
        self._patches[id(owner), name] = (vars(owner), name, value)

    def wrap(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        """The module's forward, as patched so far, becomes the wrapper's first argument."""
        earlier = self._patches.get((id(module), "forward"))
        self.add(module, "forward", functools.partial(wrapper, earlier[2] if earlier else module.forward))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        patches = list(self._patches.values())
        before = [attributes.get(name, _ABSENT) for attributes, name, _ in patches]
        for attributes, name, value in patches:
            attributes[name] = value
        try:
            yield
        finally:
            for (attributes, name, _), earlier in zip(patches, before, strict=True):
                if earlier is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = earlier

    def recompute(self, blocks: Sequence[nn.Module], *, offload: bool = False) -> None:
        """Activation checkpointing: each block keeps only its input, and runs again in the backward pass."""
        for block in blocks:
            self.wrap(block, self._offloaded if offload else self.checkpointed)

    def _offloaded(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not args:  # a checkpoint saves only what is given by position
            hidden = kwargs.pop("hidden_states")
            return self._offloaded(lambda first, **others: forward(hidden_states=first, **others), hidden, **kwargs)
        with offloading(args[0]):
            return self.checkpointed(forward, *args, **kwargs)

    def checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The backward pass comes after the model's call has ended, and must meet the same patches.
        return checkpoint(
            forward, *args, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), self.applied()), **kwargs
        )
