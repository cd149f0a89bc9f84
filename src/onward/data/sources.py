"""Examples by index, as views of the cached tokens."""

import bisect
import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from onward.core.examples import IGNORED, Example, Source
from onward.data.cache import CachedTokens
from onward.store.checksums import new_checksum

# With fewer, an example could hold only the last token of one document and the first of the next: no target.
MIN_PACKED_LENGTH = 4
# In the cache, the label of a token that starts a further document of its example. No first token is supervised.
NEXT_DOCUMENT = -101


def combined(*parts: object) -> str:
    return new_checksum("\x00".join(map(str, parts)).encode()).hexdigest()


class _Cut:
    """The tokens, cut into examples at `ends`."""

    def __init__(self, cached: CachedTokens, ends: NDArray[np.int64], *settings: object) -> None:
        self._cached = cached
        self._ends = ends
        self.fingerprint = combined(cached.fingerprint, *settings)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends, prepend=0)

    def __len__(self) -> int:
        return len(self._ends)

    def _bounds(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        return int(self._ends[index - 1]) if index else 0, int(self._ends[index])


class Documents(_Cut):
    """Examples of one document or of several, with a label for each token."""

    def __init__(self, cached: CachedTokens) -> None:
        super().__init__(cached, cached.ends)

    def __getitem__(self, index: int) -> Example:
        start, end = self._bounds(index)
        labels = self._cached.labels[start:end].astype(np.int64)
        starts = np.flatnonzero(labels == NEXT_DOCUMENT)
        labels[starts] = IGNORED
        lengths = np.diff(starts, prepend=0, append=end - start)
        return Example(self._cached.tokens[start:end].astype(np.int64), labels, tuple(lengths.tolist()))


class ClassifiedDocuments(_Cut):
    """One document an example, with its class's place among `label_names`."""

    def __init__(self, cached: CachedTokens, label_names: Sequence[str]) -> None:
        numbers = {name: number for number, name in enumerate(label_names)}
        self._classes = np.array([numbers[name] for name in cached.tally.classes], dtype=np.int64)
        super().__init__(cached, cached.ends, self._classes.tolist())

    def __getitem__(self, index: int) -> Example:
        start, end = self._bounds(index)
        label = self._classes[self._cached.labels[[index]]]
        return Example(self._cached.tokens[start:end].astype(np.int64), label, (end - start,))


class PackedText(_Cut):
    """Documents end to end, cut every `max_length` tokens."""

    def __init__(self, cached: CachedTokens, max_length: int, max_examples: int | None = None) -> None:
        count = len(cached.tokens)
        ends = np.minimum(np.arange(max_length, count + max_length, max_length, dtype=np.int64), count)
        if count % max_length == 1 and len(ends) > 1:
            ends[-2] -= 1  # a lone end token has nothing to be predicted from, so it takes its neighbour along
        super().__init__(cached, ends[:max_examples], max_length, len(ends[:max_examples]))

    def count_targets(self) -> int:
        """Every token but the first of each piece."""
        documents = self._cached.ends
        within = np.searchsorted(documents, self._ends)
        pieces = int(within[-1]) + len(self) - int(np.count_nonzero(documents[within[:-1]] == self._ends[:-1]))
        return int(self._ends[-1]) - pieces

    def __getitem__(self, index: int) -> Example:
        start, end = self._bounds(index)
        first, last = np.searchsorted(self._cached.ends, [start + 1, end])
        edges = np.concatenate([[start], self._cached.ends[first:last], [end]]) - start
        tokens = self._cached.tokens[start:end].astype(np.int64)
        labels = tokens.copy()
        labels[edges[:-1]] = IGNORED
        return Example(tokens, labels, tuple(np.diff(edges).tolist()))


class Selection:
    def __init__(self, source: Source, indices: NDArray[np.int64]) -> None:
        self._source = source
        self._indices = indices
        self.fingerprint = combined(source.fingerprint, new_checksum(indices.astype("<i8").tobytes()).hexdigest())

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self._source.lengths[self._indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._source[int(self._indices[index])]


class Concatenation:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self.fingerprint = combined(*(source.fingerprint for source in sources))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.concatenate([source.lengths for source in self._sources])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        return self._sources[part][index - self._starts[part]]
