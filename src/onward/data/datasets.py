"""Examples by index, as views of the cached tokens."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from onward.checksums import new_checksum
from onward.data.cache import CachedTokens
from onward.engine.examples import IGNORED, Example, TokenizedDataset

# With fewer, an example could hold only the last token of one document and the first of the next: no target.
MIN_PACKED_LENGTH = 4
# In the cache, the label of a token that starts a further document of its example. No first token is supervised.
NEXT_DOCUMENT = -101
_BLOCK = 2**24

Range = tuple[int, int]  # of an entry's tokens, the end not included


def combined(*parts: object) -> str:
    return new_checksum("\x00".join(map(str, parts)).encode()).hexdigest()


class CachedDataset:
    """The cached tokens, cut into examples at `ends`."""

    def __init__(self, cached: CachedTokens, ends: NDArray[np.int64], *settings: object) -> None:
        self.cached = cached
        self.ends = ends
        self.fingerprint = combined(cached.fingerprint, *settings)

    @cached_property
    def token_counts(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.token_counts

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def document_ends(self) -> NDArray[np.int64]:
        """Where each document ends in the cached tokens."""
        if not self.cached.tally.several_documents:
            return self.cached.ends
        labels = self.cached.labels
        blocks = range(0, len(labels), _BLOCK)
        inner = [start + np.flatnonzero(labels[start : start + _BLOCK] == NEXT_DOCUMENT) for start in blocks]
        return np.sort(np.concatenate([self.cached.ends, *inner]))

    def __getitem__(self, index: int) -> Example:
        raise NotImplementedError

    def _bounds(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        return int(self.ends[index - 1]) if index else 0, int(self.ends[index])


class Documents(CachedDataset):
    """Examples of one document or of several, with a label for each token."""

    def __init__(self, cached: CachedTokens) -> None:
        super().__init__(cached, cached.ends)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        start, end = self._bounds(index)
        labels = self.cached.labels[start:end].astype(np.int64)
        starts = np.flatnonzero(labels == NEXT_DOCUMENT)
        labels[starts] = IGNORED
        lengths = np.diff(starts, prepend=0, append=end - start)
        tokens = self.cached.tokens[start:end].astype(np.int64)
        return Example(tokens, labels, tuple(lengths.tolist()), extras=self.cached.extras(index))


def class_record(number: int, token_types: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """A classifier's example among the cache's labels: its class, then any token types as negative numbers."""
    if token_types is None or not token_types.any():
        return np.array([number])
    return np.concatenate([[number], -1 - token_types])


class ClassifiedDocuments(CachedDataset):
    """One document an example. `numbers` gives the class of each label, or IGNORED."""

    def __init__(self, cached: CachedTokens, numbers: Mapping[str, int]) -> None:
        classes = np.array([numbers[label] for label in cached.tally.classes], dtype=np.int64)
        super().__init__(cached, cached.ends, classes.tolist())
        self._records = np.append(np.flatnonzero(cached.labels >= 0), len(cached.labels))
        self.classes: NDArray[np.int64] = classes[cached.labels[self._records[:-1]]]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        start, end = self._bounds(index)
        tokens, label = self.cached.tokens[start:end].astype(np.int64), self.classes[[index]]
        types = self.cached.labels[self._records[index] + 1 : self._records[index + 1]].astype(np.int64)
        token_types = -1 - types if len(types) else None
        return Example(tokens, label, (end - start,), token_type_ids=token_types, extras=self.cached.extras(index))


class PackedText(CachedDataset):
    """Documents end to end, cut every `max_length` tokens."""

    def __init__(self, cached: CachedTokens, max_length: int, max_examples: int | None = None) -> None:
        count = len(cached.tokens)
        ends = np.minimum(np.arange(max_length, count + max_length, max_length, dtype=np.int64), count)
        if count % max_length == 1 and len(ends) > 1:
            ends[-2] -= 1  # a lone end token has nothing to be predicted from, so it takes its neighbour along
        super().__init__(cached, ends[:max_examples], max_length, len(ends[:max_examples]))

    def count_targets(self) -> int:
        """Every token but the first of each piece."""
        documents = self.cached.ends
        within = np.searchsorted(documents, self.ends)
        pieces = int(within[-1]) + len(self) - int(np.count_nonzero(documents[within[:-1]] == self.ends[:-1]))
        return int(self.ends[-1]) - pieces

    def __getitem__(self, index: int) -> Example:
        return self.example_of(self.pieces(*self._bounds(index)))

    def pieces(self, start: int, end: int) -> list[Range]:
        """That range of the tokens, cut where documents end."""
        first, last = np.searchsorted(self.cached.ends, [start + 1, end])
        return list(itertools.pairwise([start, *self.cached.ends[first:last].tolist(), end]))

    def example_of(self, pieces: Sequence[Range]) -> Example:
        lengths = tuple(end - start for start, end in pieces)
        tokens = np.concatenate([self.cached.tokens[start:end] for start, end in pieces]).astype(np.int64)
        labels = tokens.copy()
        labels[np.cumsum([0, *lengths[:-1]])] = IGNORED
        return Example(tokens, labels, lengths)


class TrimmedText:
    """Packed text, of which some examples keep only the given pieces."""

    def __init__(self, text: PackedText, pieces: Mapping[int, Sequence[Range]]) -> None:
        self._text, self._pieces = text, pieces
        self.fingerprint = combined(text.fingerprint, sorted(pieces.items()))
        self.lengths = text.lengths.copy()
        for index, kept in pieces.items():
            self.lengths[index] = sum(end - start for start, end in kept)

    def __len__(self) -> int:
        return len(self._text)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        return self._text.example_of(self._pieces[index]) if index in self._pieces else self._text[index]


class Selection:
    def __init__(self, source: TokenizedDataset, indices: NDArray[np.int64]) -> None:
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
    def __init__(self, sources: Sequence[TokenizedDataset]) -> None:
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
