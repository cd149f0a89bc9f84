"""Under ddp, the ranks sum the later blocks' gradients while the step's last backward pass is at the earlier ones."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import torch

from onward.distributed.world import buckets_of, start_sum

_IN_FLIGHT = 2  # each bucket may be a copy


class OverlappedSum:
    """Of one step. Every rank sends the same buckets in the same order, so when each is sent changes no bit."""

    def __init__(self, sums: Mapping[torch.Tensor, torch.Tensor], settle: Callable[[], None]) -> None:
        """`sums` gives each weight's gradient, which is up to date after `settle`."""
        self._sums, self._settle = sums, settle
        self._waiting = list(buckets_of(sums.values()))  # sent from the end, where the backward pass begins
        self._complete: set[torch.Tensor] = set()
        self._in_flight: collections.deque[Callable[[], None]] = collections.deque()

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        # A weight's node runs after all of its uses, even those that have added to its sum directly.
        nodes = {weight: torch.autograd.graph.get_gradient_edge(weight).node for weight in self._sums}
        with contextlib.ExitStack() as exits:
            for weight, node in nodes.items():
                exits.enter_context(node.register_hook(functools.partial(self._reached, self._sums[weight])))
            yield

    def _reached(self, gradient: torch.Tensor, *_: object) -> None:
        self._complete.add(gradient)
        while self._waiting and self._complete.issuperset(self._waiting[-1]):
            self._settle()
            self._send_next()

    def _send_next(self) -> None:
        if len(self._in_flight) == _IN_FLIGHT:
            self._in_flight.popleft()()
        self._in_flight.append(start_sum(self._waiting.pop()))

    def finish(self) -> None:
        while self._waiting:
            self._send_next()
        while self._in_flight:
            self._in_flight.popleft()()
