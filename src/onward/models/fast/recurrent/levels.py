"""A forest, level by level. A segment starts from its parent's final state, so the levels take turns."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from onward.engine.examples import paths_of, starts_of
from onward.models.collate import send
from onward.models.fast.layout import Layout
from onward.models.row_sums import copies_of_rows
from onward.models.sharing.carried import STATE

T = TypeVar("T")


@dataclass(frozen=True)
class Level:
    """Segments that lie end to end, none of which waits for another."""

    lengths: tuple[int, ...]
    device: torch.device
    is_continued: bool = False  # whether the segments' final states are needed
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(level, *arguments)`, computed once for all layers."""
        if (key := (make, *arguments)) not in self._derived:
            self._derived[key] = make(self, *arguments)
        found: T = self._derived[key]
        return found

    def indices(self, numbers: ArrayLike) -> torch.Tensor:
        return send(torch.tensor(np.ravel(numbers), dtype=torch.int64), self.device)


# Takes a level, its segments' initial states or None for zeros, and tensors with a row for each of its tokens.
# Gives a row for each token, and the final states if the level is continued.
Kernel = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]


class Levels:
    def __init__(self, layout: Layout) -> None:
        depths = [len(path) for path in paths_of(layout.parents)]
        order, starts = sorted(range(len(depths)), key=depths.__getitem__), starts_of(layout.lengths)
        members = [list(segments) for _, segments in itertools.groupby(order, key=depths.__getitem__)]
        self._device, self._with_prefix = layout.device, layout.with_prefix
        # A carried prefix is a chain, so its segments are the first of their levels.
        self._handed_on = layout.prefix_ends
        self._inherited = sorted(set(layout.inherited.values()))
        self._levels = [
            Level(
                tuple(layout.lengths[segment] for segment in segments),
                layout.device,
                is_continued=depth < max(len(members) - 1, len(self._handed_on)),
            )
            for depth, segments in enumerate(members)
        ]
        # Where each segment finds its initial state: a root among zeros and the inherited, others in the level before.
        ends = [0, *self._inherited]
        self._sources = [tuple(ends.index(layout.inherited.get(root, 0)) for root in members[0])]
        for above, segments in itertools.pairwise(members):
            places: dict[int | None, int] = {segment: place for place, segment in enumerate(above)}
            self._sources.append(tuple(places[layout.parents[segment]] for segment in segments))
        self._tokens = None
        if order != sorted(order):
            self._tokens = np.concatenate([np.arange(starts[segment], starts[segment + 1]) for segment in order])

    @functools.cached_property
    def reordering(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """From the tokens' order to the levels', and back. None where they are the same."""
        if self._tokens is None:
            return None
        return self._levels[0].indices(self._tokens), self._levels[0].indices(np.argsort(self._tokens))

    def scan(
        self, name: str, kernel: Kernel, rows: Sequence[torch.Tensor], blank: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        """`rows` are in the levels' order, and `blank` gives that many states of zeros."""
        states = None
        if self._inherited:
            # A carried state gets its gradient on the way back to these.
            none = blank(0).requires_grad_(any(part.requires_grad for part in rows))
            states = torch.cat([blank(1), *(self._carried(name, end, none) for end in self._inherited)])
        sizes, outputs = [sum(level.lengths) for level in self._levels], []
        parts = zip(*(part.split(sizes) for part in rows), strict=True) if len(sizes) > 1 else [tuple(rows)]
        for depth, (level, sources, own) in enumerate(zip(self._levels, self._sources, parts, strict=True)):
            initial = None if states is None else copies_of_rows(states, level.derived(Level.indices, sources))
            output, states = kernel(level, initial, *own)
            if states is not None and depth < len(self._handed_on):
                states = torch.cat([self._carried(name, self._handed_on[depth], states[:1]), states[1:]])
            outputs.append(output)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _carried(self, name: str, end: int, state: torch.Tensor) -> torch.Tensor:
        assert self._with_prefix
        return self._with_prefix(f"{STATE}.{name}.{end}", state)


def levels_of(layout: Layout) -> Levels:
    if Levels not in layout.derived:
        layout.derived[Levels] = Levels(layout)
    levels: Levels = layout.derived[Levels]
    return levels
