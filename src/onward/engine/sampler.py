"""Which example comes at which position: a pure function, so that a resume needs only the position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onward.engine.lengths import AnyLengths, Lengths
from onward.engine.seeds import derive_seed, shuffled

Numbers = NDArray[np.int64]

_SHARE_SCALE = 2**24
_FIRST_SCAN, _LONGEST_SCAN = 2**8, 2**18  # in positions


@dataclass(frozen=True)
class Sampler:
    """An endless sequence over sources that lie end to end in one dataset.

    With `weights`, the sources are interleaved in those shares, and each is shuffled and repeated on its own.
    An epoch is as many examples as the dataset has. Its last step is short, unless `full_steps` lets it run on.
    """

    sizes: tuple[int, ...]
    seed: int
    weights: tuple[float, ...] | None = None
    shuffle: bool = True
    full_steps: bool = False

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def draws(self, start: int, stop: int) -> tuple[Numbers, Numbers]:
        """For each position, the epoch of its source and its index in the dataset."""
        positions = np.arange(start, stop, dtype=np.int64)
        if self.weights is None:
            return self._draws_of(0, self.size, positions)
        epochs, indices = np.empty_like(positions), np.empty_like(positions)
        places = np.arange(len(positions))
        for source, share in enumerate(self._shares()):
            taken = positions * share // _SHARE_SCALE
            mine = (positions + 1) * share // _SHARE_SCALE > taken
            epochs[places[mine]], within = self._draws_of(source, self.sizes[source], taken[mine])
            indices[places[mine]] = within + sum(self.sizes[:source])
            positions, places = (positions - taken)[~mine], places[~mine]
        return epochs, indices

    def times_seen(self, examples: int) -> list[float]:
        """How often each source has been gone through after that many examples."""
        if self.weights is None:
            return [examples / self.size] * len(self.sizes)
        times = []
        for size, share in zip(self.sizes, self._shares(), strict=True):
            taken = examples * share // _SHARE_SCALE
            times.append(taken / size)
            examples -= taken
        return times

    def step_end(self, cursor: int, batch_size: int) -> int:
        if self.full_steps:
            return cursor + batch_size
        return min(cursor + batch_size, (cursor // self.size + 1) * self.size)

    def steps_between(self, cursor: int, target: int, batch_size: int) -> int:
        """The steps that take the cursor to `target` or just past it."""
        if target <= cursor:
            return 0
        epoch_end = (cursor // self.size + 1) * self.size
        if self.full_steps or target <= epoch_end:
            return math.ceil((target - cursor) / batch_size)
        epochs, rest = divmod(target - epoch_end, self.size)
        counts = (epoch_end - cursor, self.size, rest)
        first, each, last = (math.ceil(count / batch_size) for count in counts)
        return first + epochs * each + last

    def position_after_tokens(self, cursor: int, tokens: int, lengths: AnyLengths | Sequence[int]) -> int:
        """The first position by which `tokens` more tokens have been seen."""
        lengths = lengths if isinstance(lengths, Lengths) else np.asarray(lengths)
        scan = _FIRST_SCAN  # a long scan goes through thousands of shuffles of a small source
        while tokens > 0:
            if self.weights is None and cursor % self.size == 0:
                epochs = (tokens - 1) // int(lengths.sum())
                cursor, tokens = cursor + epochs * self.size, tokens - epochs * int(lengths.sum())
            stop = min(cursor + scan, (cursor // self.size + 1) * self.size if not self.weights else 2**62)
            seen = np.cumsum(lengths[self.draws(cursor, stop)[1]])
            if seen[-1] >= tokens:
                return cursor + int(np.searchsorted(seen, tokens)) + 1
            cursor, tokens = stop, tokens - int(seen[-1])
            scan = min(2 * scan, _LONGEST_SCAN)
        return cursor

    def _shares(self) -> list[int]:
        """Each source's share of what the sources before it leave."""
        weights = self.weights or ()
        return [max(1, round(_SHARE_SCALE * weight / sum(weights[place:]))) for place, weight in enumerate(weights)]

    def _draws_of(self, source: int, size: int, counts: Numbers) -> tuple[Numbers, Numbers]:
        epochs, indices = np.divmod(counts, size)
        if self.shuffle:
            for epoch in np.unique(epochs).tolist():
                here = epochs == epoch
                indices[here] = shuffled(indices[here], size, derive_seed(self.seed, "order", source, epoch))
        return epochs, indices
