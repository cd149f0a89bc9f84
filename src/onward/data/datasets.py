"""Examples by index, as views of the cached tokens."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.checksums import new_checksum
from onward.data.cache import CachedTokens
from onward.data.memos import remembered
from onward.engine.examples import IGNORED, Example, TokenizedDataset
from onward.engine.lengths import AnyLengths, Differences, Removal, Runs, joined, without

# With fewer, an example could hold only the last token of one document and the first of the next: no target.
MIN_PACKED_LENGTH = 4
# In the cache, the label of a token that starts a further document of its example. No first token is supervised.
NEXT_DOCUMENT = -101
_BLOCK = 2**24
_ENDS_BLOCK = 2**20

Range = tuple[int, int]  # of an entry's tokens, the end not included


def combined(*parts: object) -> str:
    return new_checksum("\x00".join(map(str, parts)).encode()).hexdigest()


class CachedDataset:
    """The cached tokens, cut into examples. Unless a subclass cuts them otherwise, each row is one."""

    def __init__(self, cached: CachedTokens, *settings: object) -> None:
        self.cached = cached
        self.fingerprint = combined(cached.fingerprint, *settings)

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """Of all examples at once, which a launch on a large corpus must not need."""
        return np.asarray(self.cached.ends)

    @cached_property
    def token_counts(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    @cached_property
    def lengths(self) -> AnyLengths:
        return self.token_counts if isinstance(self.cached.ends, np.ndarray) else Differences(self.cached.ends)

    @property
    def token_count(self) -> int:
        return self._bounds(-1)[1]

    def __len__(self) -> int:
        return len(self.cached.ends)

    @property
    def document_ends(self) -> NDArray[np.int64]:
        """Where each document ends in the cached tokens."""
        if not self.cached.tally.several_documents:
            return np.asarray(self.cached.ends)
        labels = self.cached.labels
        blocks = range(0, len(labels), _BLOCK)
        inner = [start + np.flatnonzero(labels[start : start + _BLOCK] == NEXT_DOCUMENT) for start in blocks]
        return np.sort(np.concatenate([np.asarray(self.cached.ends), *inner]))

    def __getitem__(self, index: int) -> Example:
        raise NotImplementedError

    def _bounds(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        return int(self.cached.ends[index - 1]) if index else 0, int(self.cached.ends[index])


class Documents(CachedDataset):
    """Examples of one document or of several, with a label for each token."""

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
        super().__init__(cached, classes.tolist())
        labels = np.asarray(cached.labels)
        self._records = np.append(np.flatnonzero(labels >= 0), len(labels))
        self.classes: NDArray[np.int64] = classes[labels[self._records[:-1]]]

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
        tokens = len(cached.tokens)
        count = -(-tokens // max_length)
        self._max_length, self._count = max_length, min(count, max_examples or count)
        # A lone end token has nothing to be predicted from, so it takes its neighbour along: this cut comes earlier.
        self._early_cut = tokens - 1 if tokens % max_length == 1 and count > 1 else -1
        super().__init__(cached, max_length, self._count)

    def __len__(self) -> int:
        return self._count

    def _ends_of(self, indices: Any) -> Any:
        cuts = (indices + 1) * self._max_length
        return np.minimum(cuts - (cuts == self._early_cut), len(self.cached.tokens))

    def _bounds(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        return int(self._ends_of(index - 1)), int(self._ends_of(index))

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return np.asarray(self._ends_of(np.arange(len(self))))

    @cached_property
    def lengths(self) -> Runs:
        """Only the last two may be short."""
        last = np.arange(max(0, len(self) - 3), len(self))
        return Runs(last + 1, self._ends_of(last) - self._ends_of(last - 1))

    def count_targets(self) -> int:
        """Every token but the first of each piece."""
        pieces: int = remembered("pieces", self.fingerprint, self._count_pieces, size=len(self.cached.tokens))
        return self.token_count - pieces

    def _count_pieces(self) -> int:
        pieces = len(self)
        for first in range(0, len(self.cached.ends), _ENDS_BLOCK):
            ends = self.cached.ends[first : first + _ENDS_BLOCK]
            ends = ends[ends < self.token_count]
            pieces += int(np.count_nonzero(self._ends_of((ends - 1) // self._max_length) != ends))
        return pieces

    def __getitem__(self, index: int) -> Example:
        return self.example_of(self.pieces(*self._bounds(index)))

    def pieces(self, start: int, end: int) -> list[Range]:
        """That range of the tokens, cut where documents end."""
        first, last = (int(self.cached.ends.searchsorted(place)) for place in (start + 1, end))
        return list(itertools.pairwise([start, *self.cached.ends[first:last].tolist(), end]))

    def example_of(self, pieces: Sequence[Range]) -> Example:
        lengths = tuple(end - start for start, end in pieces)
        first = pieces[0][0]
        around = self.cached.tokens[first : pieces[-1][1]]  # in one reading
        tokens = np.concatenate([around[start - first : end - first] for start, end in pieces]).astype(np.int64)
        labels = tokens.copy()
        labels[np.cumsum([0, *lengths[:-1]])] = IGNORED
        return Example(tokens, labels, lengths)


class TrimmedText:
    """Packed text, of which some examples keep only the given pieces."""

    def __init__(self, text: PackedText, pieces: Mapping[int, Sequence[Range]]) -> None:
        self._text, self._pieces = text, pieces
        self.fingerprint = combined(text.fingerprint, sorted(pieces.items()))
        lengths = [sum(end - start for start, end in kept) for kept in pieces.values()]
        self.lengths = text.lengths.changed(np.array(list(pieces)), np.array(lengths))

    def __len__(self) -> int:
        return len(self._text)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        return self._text.example_of(self._pieces[index]) if index in self._pieces else self._text[index]


def checksum_of_indices(indices: NDArray[np.int64]) -> str:
    return new_checksum(indices.astype("<i8").tobytes()).hexdigest()


class Selection:
    def __init__(self, source: TokenizedDataset, indices: NDArray[np.int64]) -> None:
        self._source = source
        self._indices = indices
        self.fingerprint = combined(source.fingerprint, checksum_of_indices(indices))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self._source.lengths[self._indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._source[int(self._indices[index])]


class Remainder:
    """A source without some of its examples. It equals the `Selection` of the others, which are never listed."""

    def __init__(self, source: TokenizedDataset, removed: NDArray[np.int64]) -> None:
        self._source, self._removal = source, Removal(removed)
        grounds = len(source), checksum_of_indices(removed)
        self.fingerprint = combined(source.fingerprint, remembered("kept", grounds, self._checksum, size=len(source)))

    def _checksum(self) -> str:
        checksum = new_checksum()
        for first in range(0, len(self), _ENDS_BLOCK):
            kept = self._removal.original(np.arange(first, min(first + _ENDS_BLOCK, len(self))))
            checksum.update(kept.astype("<i8").tobytes())
        return checksum.hexdigest()

    @cached_property
    def lengths(self) -> AnyLengths:
        return without(self._source.lengths, self._removal)

    def __len__(self) -> int:
        return len(self._source) - len(self._removal.removed)

    def __getitem__(self, index: int) -> Example:
        return self._source[int(self._removal.original(range(len(self))[index]))]


class Concatenation:
    def __init__(self, sources: Sequence[TokenizedDataset]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(map(len, sources))]
        self.fingerprint = combined(*(source.fingerprint for source in sources))

    @cached_property
    def lengths(self) -> AnyLengths:
        return joined([source.lengths for source in self._sources])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        return self._sources[part][index - self._starts[part]]
