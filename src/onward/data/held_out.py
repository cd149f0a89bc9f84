"""Keeps held-out content out of training, wherever it is repeated.

Documents are compared by their tokens. A few sampled tokens rule out nearly all of them at once, so that only likely
copies are read whole. Where a copy is found, the same range of it is left out as is held out of the original.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from onward import signals
from onward.checksums import new_checksum
from onward.data.cache import Readable
from onward.data.counts import Counts
from onward.data.datasets import (
    CachedDataset,
    Documents,
    PackedText,
    Range,
    Remainder,
    Selection,
    TrimmedText,
    checksum_of_indices,
)
from onward.data.entries import TOKEN_RULES, Entry
from onward.data.memos import remembered
from onward.engine.examples import TokenizedDataset, count_targets

Indices = NDArray[np.int64]

_REASON = "also held out"
_SAMPLED_TOKENS = 8
_BLOCK = 2**20
_PROBED_AT_ONCE = 2**16
_RUN, _STRIDE, _EDGE = 12, 24, 2  # in tokens, for the search within a text file
_MOST_ALIKE = 16  # of the pieces that share a run, so that boilerplate cannot make that search quadratic
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Share:
    """Some of an entry's examples: all but the `listed` ones, or only those. The list is sorted, and is short."""

    entry: Entry
    source: CachedDataset
    counts: Counts  # of the whole entry
    listed: Indices
    is_only_listed: bool = False

    def __len__(self) -> int:
        return len(self.listed) if self.is_only_listed else len(self.source) - len(self.listed)

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """For each example of the source."""
        chosen = np.full(len(self.source), not self.is_only_listed)
        chosen[self.listed] = self.is_only_listed
        return chosen

    def selection(self) -> TokenizedDataset:
        return Selection(self.source, self.listed) if self.is_only_listed else _without(self.source, self.listed)


def _without(source: TokenizedDataset, removed: Indices) -> TokenizedDataset:
    return Remainder(source, removed) if len(removed) else source


class _Repeats(NamedTuple):
    """What a share loses, as JSON can hold it."""

    dropped: list[int]
    trimmed: list[tuple[int, list[Range]]]  # examples of packed text, with the pieces that they keep
    losses: dict[str, int]  # for `Counts.without`


def without_held_out(shares: Sequence[Share], held_out: Sequence[Share]) -> list[tuple[TokenizedDataset, Counts]]:
    """What is left of each share to train on, and its entry's counts after that."""
    if not held_out:
        return [(share.selection(), share.counts) for share in shares]
    grounds = [TOKEN_RULES, *([_grounds(share) for share in group] for group in (shares, held_out))]
    size = sum(len(share.source.cached.tokens) for share in (*shares, *held_out))
    found = remembered("repeats", grounds, lambda: list(_repeats(shares, held_out)), size=size)
    return [_remainder(share, _Repeats(*repeats)) for share, repeats in zip(shares, found, strict=True)]


def _grounds(share: Share) -> list[object]:
    entry, listed = share.entry, checksum_of_indices(share.listed)
    kinds = entry.kind, entry.has_text_files, entry.cached.tally.pretokenized
    return [share.source.fingerprint, listed, share.is_only_listed, *kinds]


def _remainder(share: Share, repeats: _Repeats) -> tuple[TokenizedDataset, Counts]:
    source: TokenizedDataset = share.source
    if repeats.trimmed:
        assert isinstance(source, PackedText)
        source = TrimmedText(source, {index: [(a, b) for a, b in kept] for index, kept in repeats.trimmed})
    removed = np.union1d(share.listed, np.array(repeats.dropped, dtype=np.int64))
    counts = share.counts.without(_REASON, **repeats.losses) if repeats.losses else share.counts
    return _without(source, removed), counts


def _repeats(shares: Sequence[Share], held_out: Sequence[Share]) -> Iterator[_Repeats]:
    documents = [_pieces(share, share.source.document_ends) for share in held_out]
    windows = [_pieces(share, share.source.ends) for share in held_out if isinstance(share.source, PackedText)]
    for share in shares:
        source = share.source
        copies = list(_copies(source, source.document_ends, documents))
        if isinstance(source, PackedText):
            copies += _copies(source, source.ends, windows)
        if isinstance(source, PackedText) and share.entry.has_text_files:
            copies += _excerpts(source.cached.tokens, [one for one in documents if one.source is not source])
        if isinstance(source, PackedText):
            yield _trim_text(share, source, _merged(copies)) if copies else _Repeats([], [], {})
        else:
            yield _drop_examples(share, _whole_copies(share, copies) | _continuations(share, held_out))


class _Pieces(NamedTuple):
    """The held-out ranges of an entry's tokens, each within one document."""

    source: CachedDataset
    starts: Indices
    ends: Indices
    documents: Indices  # their numbers
    document_starts: Indices
    document_ends: Indices
    probes: NDArray[np.uint64]  # of their documents


def _pieces(share: Share, document_ends: Indices) -> _Pieces:
    ends = np.union1d(share.source.ends, document_ends[document_ends < share.source.ends[-1]])
    starts = _starts(ends)
    is_held_out = share.chosen[np.searchsorted(share.source.ends, ends)]
    starts, ends = starts[is_held_out], ends[is_held_out]
    documents = np.searchsorted(document_ends, ends)
    bounds = _starts(document_ends)[documents], document_ends[documents]
    return _Pieces(share.source, starts, ends, documents, *bounds, _probes(share.source.cached.tokens, *bounds))


def _starts(ends: Indices) -> Indices:
    return np.concatenate([[0], ends[:-1]])


def _probes(tokens: Readable, starts: Indices, ends: Indices) -> NDArray[np.uint64]:
    """A hash of each range's length and of a few of its tokens."""
    probes = (ends - starts).astype(np.uint64)
    parts = np.arange(1, 2 * _SAMPLED_TOKENS, 2)
    for first in range(0, len(probes), _PROBED_AT_ONCE):
        signals.leave_if_stopped()
        block = slice(first, first + _PROBED_AT_ONCE)
        lengths = ends[block] - starts[block]
        for sampled in tokens[starts[block, None] + lengths[:, None] * parts // (2 * _SAMPLED_TOKENS)].T:
            probes[block] *= _MULTIPLIER
            probes[block] += sampled
    return probes


def _copies(source: CachedDataset, ends: Indices, held_out: Sequence[_Pieces]) -> Iterator[Range]:
    """The held-out ranges of those among the source's documents that equal another, held-out one."""
    if not held_out:
        return
    tokens, starts = source.cached.tokens, _starts(ends)
    probes = _probes(tokens, starts, ends)
    known, pieces = np.unique(np.concatenate([one.probes for one in held_out]), return_counts=True)
    nearest = np.minimum(np.searchsorted(known, probes), len(known) - 1)
    matches = np.where(known[nearest] == probes, pieces[nearest], 0)
    for one in held_out:
        if one.source is source:  # a document that eval_fraction holds out is not a copy of itself
            matches -= np.bincount(one.documents, minlength=len(ends))
    suspects = np.flatnonzero(matches > 0)
    ranges = _ranges_by_content(held_out, probes[suspects])
    for start, end in zip(starts[suspects].tolist(), ends[suspects].tolist(), strict=True):
        signals.leave_if_stopped()
        for first, last in ranges.get(_digest(tokens, start, end), ()):
            yield start + first, start + last


def _ranges_by_content(held_out: Sequence[_Pieces], probes: NDArray[np.uint64]) -> dict[bytes, set[Range]]:
    """For the documents with one of these probes: what is held out of each, counted from its start."""
    ranges: dict[bytes, set[Range]] = defaultdict(set)
    for one in held_out:
        digests: dict[int, bytes] = {}
        for piece in np.flatnonzero(np.isin(one.probes, probes)):
            start = int(one.document_starts[piece])
            if start not in digests:
                digests[start] = _digest(one.source.cached.tokens, start, int(one.document_ends[piece]))
            ranges[digests[start]].add((int(one.starts[piece]) - start, int(one.ends[piece]) - start))
    return ranges


def _digest(tokens: Readable, start: int, end: int) -> bytes:
    checksum = new_checksum()
    for first in range(start, end, _BLOCK):
        checksum.update(tokens[first : min(first + _BLOCK, end)].tobytes())
    return checksum.digest()


def _excerpts(tokens: Readable, held_out: Sequence[_Pieces]) -> Iterator[Range]:
    """Where a text file, which may be a whole corpus, holds a held-out piece at any place.

    Every _STRIDE-th run of the tokens is looked up among _STRIDE neighbouring runs from the middle of each piece.
    """
    pieces = [core for one in held_out for core in _cores(one) if len(core) >= 2 * _STRIDE]
    if not pieces or len(tokens) < _RUN:
        return
    middles = [len(piece) // 2 - _STRIDE for piece in pieces]
    around = np.stack([piece[middle : middle + 2 * _STRIDE] for piece, middle in zip(pieces, middles, strict=True)])
    anchors = _run_hashes(sliding_window_view(around, _RUN, axis=1)[:, :_STRIDE]).ravel()
    order = np.argsort(anchors, kind="stable")
    anchors = anchors[order]
    for first in range(0, (len(tokens) - _RUN) // _STRIDE + 1, _PROBED_AT_ONCE):
        signals.leave_if_stopped()
        block = tokens[first * _STRIDE : (first + _PROBED_AT_ONCE) * _STRIDE]
        hashes = _run_hashes(sliding_window_view(block, _RUN)[::_STRIDE])
        nearest = np.minimum(np.searchsorted(anchors, hashes), len(anchors) - 1)
        for hit in np.flatnonzero(anchors[nearest] == hashes).tolist():
            alike = slice(nearest[hit], nearest[hit] + _MOST_ALIKE)
            for anchor in order[alike][anchors[alike] == hashes[hit]].tolist():
                number, offset = divmod(anchor, _STRIDE)
                start = (first + hit) * _STRIDE - offset - middles[number]
                end = start + len(pieces[number])
                if start >= 0 and np.array_equal(tokens[start:end], pieces[number]):
                    yield start, end


def _cores(pieces: _Pieces) -> Iterator[NDArray[Any]]:
    """Each piece without its document's edges: the begin and end tokens, and words that a neighbour would change."""
    starts = np.maximum(pieces.starts, pieces.document_starts + _EDGE)
    ends = np.minimum(pieces.ends, pieces.document_ends - _EDGE)
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        yield pieces.source.cached.tokens[start : max(start, end)]


def _run_hashes(runs: NDArray[Any]) -> NDArray[np.uint64]:
    hashes = np.zeros(runs.shape[:-1], dtype=np.uint64)
    for place in range(_RUN):
        hashes *= _MULTIPLIER
        hashes += runs[..., place]
    return hashes


class _Gaps(NamedTuple):
    """Ranges of an entry's tokens that are left out, in order, and apart from each other."""

    starts: Indices
    ends: Indices

    def within(self, ends: Indices) -> Indices:
        """The tokens left out of each range, for ranges that lie end to end."""
        before = np.searchsorted(self.starts, ends)
        totals = np.concatenate([[0], np.cumsum(self.ends - self.starts)])[before]
        beyond = np.maximum(np.concatenate([[0], self.ends])[before] - ends, 0)
        left_out: Indices = np.diff(totals - beyond, prepend=0)
        return left_out

    def around(self, start: int, end: int) -> list[Range]:
        """What is left of the range."""
        inside = slice(np.searchsorted(self.ends, start, side="right"), np.searchsorted(self.starts, end))
        edges = zip([start, *self.ends[inside].tolist()], [*self.starts[inside].tolist(), end], strict=True)
        return [(first, last) for first, last in edges if first < last]


def _merged(ranges: Sequence[Range]) -> _Gaps:
    starts, ends = np.array(sorted(ranges), dtype=np.int64).T
    reach = np.maximum.accumulate(ends)
    is_apart = starts[1:] > reach[:-1]
    return _Gaps(starts[np.append(True, is_apart)], reach[np.append(is_apart, True)])


def _whole_copies(share: Share, copies: Sequence[Range]) -> NDArray[np.bool_]:
    """A packed row counts if it holds a held-out one. Chats that only begin alike are different chats."""
    if not copies:
        return np.zeros_like(share.chosen)
    copied = _merged(copies).within(share.source.ends)
    return copied > 0 if share.entry.cached.tally.pretokenized else copied == share.source.token_counts


class _Replies(NamedTuple):
    """The supervised replies of a share, each as the range from its document's start to its own end."""

    tokens: Readable
    starts: Indices
    ends: Indices
    examples: Indices
    is_last: NDArray[np.bool_]  # of its example
    probes: NDArray[np.uint64]

    def digests(self, among: NDArray[np.uint64]) -> Iterator[tuple[bytes, int, bool]]:
        """Of those with one of these probes, with the example and whether the reply ends it."""
        for reply in np.flatnonzero(np.isin(self.probes, among)):
            digest = _digest(self.tokens, self.starts[reply], self.ends[reply])
            yield digest, int(self.examples[reply]), bool(self.is_last[reply])


def _replies(share: Share) -> _Replies:
    source, found = share.source, []
    for first in range(0, len(source.cached.labels), _BLOCK):
        is_target = np.append(source.cached.labels[first : first + _BLOCK + 1] >= 0, False)[: _BLOCK + 1]
        found.append(first + 1 + np.flatnonzero(is_target[:-1] & ~is_target[1:]))
    ends = np.concatenate(found)
    ends = ends[ends <= source.ends[-1]]
    ends = ends[share.chosen[np.searchsorted(source.ends, ends)]]
    examples = np.searchsorted(source.ends, ends)
    starts = _starts(source.document_ends)[np.searchsorted(source.document_ends, ends)]
    is_last = np.diff(examples, append=len(source)) > 0
    return _Replies(source.cached.tokens, starts, ends, examples, is_last, _probes(source.cached.tokens, starts, ends))


def _continuations(share: Share, held_out: Sequence[Share]) -> NDArray[np.bool_]:
    """The chats that go on from a whole held-out one, or that a held-out one goes on from: both have that reply."""
    found = np.zeros_like(share.chosen)
    if not isinstance(share.source, Documents):
        return found
    ours = _replies(share)
    for theirs in (_replies(one) for one in held_out if isinstance(one.source, Documents)):
        held: dict[bytes, bool] = defaultdict(bool)
        for digest, _, is_last in theirs.digests(ours.probes):
            held[digest] |= is_last
        for digest, example, is_last in ours.digests(theirs.probes):
            found[example] |= digest in held and (is_last or held[digest])
    return found


def _drop_examples(share: Share, repeats: NDArray[np.bool_]) -> _Repeats:
    source, dropped = share.source, share.chosen & repeats
    indices = np.flatnonzero(dropped).tolist()
    targets = sum(count_targets(source[index]) for index in indices)
    tokens = int(source.token_counts[dropped].sum())
    return _Repeats(indices, [], {"rows": len(indices), "examples": len(indices), "tokens": tokens, "targets": targets})


def _trim_text(share: Share, text: PackedText, gaps: _Gaps) -> _Repeats:
    """The examples stay where they are cut, and lose the pieces that are held out."""
    dropped, trimmed = [], []
    tokens = targets = 0
    for index in np.flatnonzero(share.chosen & (gaps.within(text.ends) > 0)).tolist():
        end = int(text.ends[index])
        start = end - int(text.lengths[index])
        pieces = [piece for left in gaps.around(start, end) for piece in text.pieces(*left)]
        kept = [(first, last) for first, last in pieces if last - first > 1]  # a lone token has no target
        lost = end - start - sum(last - first for first, last in kept)
        tokens += lost
        targets += lost - len(text.pieces(start, end)) + len(kept)
        if kept:
            trimmed.append((index, kept))
        else:
            dropped.append(index)
    documents = text.document_ends
    is_copy = gaps.within(documents) == np.diff(documents, prepend=0)
    examples_of_copies = np.searchsorted(text.ends, documents[is_copy & (documents <= text.ends[-1])])
    rows = int(np.count_nonzero(share.chosen[examples_of_copies]))
    return _Repeats(dropped, trimmed, {"rows": rows, "examples": len(dropped), "tokens": tokens, "targets": targets})
