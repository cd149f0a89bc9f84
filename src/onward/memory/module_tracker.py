"""Knows which module is at work, in the backward pass too, without adding anything to the autograd graph."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onward import compat

_REMEMBERED = 2**18  # module boundaries: far more than one graph has


def in_backward() -> bool:
    return bool(compat.current_graph_task_id() != -1)


def is_storing_gradient() -> bool:
    return hasattr(compat.current_autograd_node(), "variable")


class ModuleTracker:
    """Autograd numbers its nodes as it makes them, so a node's number tells in which module's forward that was."""

    def __init__(self, at_boundary: Callable[[], None]) -> None:
        self._at_boundary = at_boundary
        self._stack: list[str] = []
        self._numbers: list[int] = []
        self._names: list[str] = []
        self._last_backward = ""

    @contextlib.contextmanager
    def following(self, root: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in root.named_modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(self._enter, name), prepend=True)
                )
                # Recomputation leaves a module by an exception, as soon as it has what it needs.
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    @property
    def in_forward(self) -> bool:
        return bool(self._stack)

    def module(self) -> str:
        if self._stack:
            return self._stack[-1]
        node = compat.current_autograd_node()
        if node is None:
            return ""
        if is_storing_gradient():  # such a node has no number
            return self._last_backward
        index = bisect.bisect_right(self._numbers, compat.number_of(node))
        name = self._names[index - 1] if index else ""
        if name != self._last_backward:
            self._last_backward = name
            self._at_boundary()
        return name

    def _enter(self, name: str, *_: Any) -> None:
        self._stack.append(name)
        self._mark()

    def _leave(self, *_: Any) -> None:
        del self._stack[-1:]
        self._mark()

    def _mark(self) -> None:
        self._at_boundary()
        if in_backward():  # on a GPU this is another thread, with numbers of its own
            return
        if len(self._numbers) > 2 * _REMEMBERED:
            del self._numbers[:_REMEMBERED], self._names[:_REMEMBERED]
        self._numbers.append(compat.next_node_number())
        self._names.append(self._stack[-1] if self._stack else "")
