"""Token shards as an entry's tokens. They stay where they are, and the cache holds only where their documents end."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import signals
from onward.data.blocks import CheckedArray, CheckedFile, LastingDataFault, grouped
from onward.data.cache import TokenChunk, Writer, token_dtype
from onward.data.counts import Tally, record
from onward.data.entry_spec import EntrySpec
from onward.data.file_checksums import FileState, checksum_memo
from onward.data.memos import forget
from onward.data.origins import Origin
from onward.data.readers.shards import Shard, indexed_starts
from onward.errors import InputError

_BLOCK_TOKENS = 2**22
_UNMARKED = "shards without the tokenizer's end token, which are each one document"
_NO_MARKS = "shards that are each one document, since there is no tokenizer to name the end token"


def check_task_takes_shards(path: str, spec: EntrySpec) -> None:
    if spec.asks or spec.feedback or all(one.kind != "text" for one in spec.formats):
        raise InputError(
            f"{path} is token shards, which hold only running text, and this job needs rows.",
            "Use task: lm, or give rows with the fields that this task learns from.",
        )
    if spec.system_prompt:
        raise InputError(
            f"system_prompt is set, and {path} is token shards, which have no place for a system turn.",
            "Remove system_prompt, and give the chats a system turn or a system field of their own.",
        )


def doubts_about(spec: EntrySpec, tally: Tally) -> Iterator[str]:
    """Signs that another tokenizer wrote the shards, which nothing in them says."""
    size = len(spec.encoder.tokenizer) if spec.encoder else spec.vocab_size
    for origin in spec.origins:
        assert origin.shard is not None
        if size > 2 ** (bits := 8 * np.dtype(origin.shard.dtype).itemsize):
            yield f"{origin.name} has tokens of {bits} bits, which cannot hold a vocabulary of {size:,}."
            break
    if _UNMARKED in tally.remarks and tally.remarks[_UNMARKED].count == len(spec.origins):
        yield f"The tokenizer's end token is nowhere in {spec.origins[0].name}, so nothing separates its documents."


def _array_of(origin: Origin) -> CheckedArray:
    shard, state = origin.shard, origin.files[0]
    assert shard is not None
    file = CheckedFile(Path(state.path), state.checksum, functools.partial(_changed, origin.name, state))
    return CheckedArray(file, shard.dtype, shard.tokens, shard.offset)


def _changed(name: str, state: FileState, fault: str) -> Exception:
    forget(checksum_memo(state.path, state.stamp))  # so that the next launch reads it whole
    return LastingDataFault(
        f"{name} has changed since it was first read: {fault}.", "Restore the file, and run the same command."
    )


class ShardTokens:
    """The tokens of all shards end to end, with the dtype that the cache would give them."""

    def __init__(self, origins: Sequence[Origin], vocab_size: int) -> None:
        self._arrays = [_array_of(origin) for origin in origins]
        self._starts = np.array(list(itertools.accumulate(map(len, self._arrays), initial=0)))
        self.dtype = np.dtype(token_dtype(vocab_size))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, key: slice | NDArray[np.int64]) -> NDArray[Any]:
        if isinstance(key, np.ndarray):
            return self._gathered(key.ravel()).reshape(key.shape)
        start, stop, _ = key.indices(len(self))
        numbers = range(int(self._starts.searchsorted(start, "right")) - 1, int(self._starts.searchsorted(stop)))
        parts = [self._arrays[one][max(0, start - self._starts[one]) : stop - self._starts[one]] for one in numbers]
        return np.concatenate([np.empty(0, self.dtype), *parts], dtype=self.dtype, casting="unsafe")

    def _gathered(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        owners, tokens = self._starts.searchsorted(indices, "right") - 1, np.empty(len(indices), self.dtype)
        for places in grouped(owners):
            owner = owners[places[0]]
            tokens[places] = self._arrays[owner][indices[places] - self._starts[owner]]
        return tokens


def index_shards(spec: EntrySpec, writer: Writer) -> Tally:
    """Checks every token against the vocabulary, and writes where the documents end."""
    tally = Tally(pretokenized=True, forms=["text"])
    for number, origin in enumerate(spec.origins):
        shard = origin.shard
        assert shard is not None
        previous, documents = 0, 1
        for edges in _edges(origin, shard, spec):
            # A lone token has no target, so it joins a neighbour.
            kept = edges[(np.diff(edges, prepend=previous) > 1) & (edges < shard.tokens - 1)]
            writer.write(TokenChunk(np.empty(0), kept))
            previous, documents = int(edges[-1]) if len(edges) else previous, documents + len(kept)
        writer.write(TokenChunk(np.empty(0), [shard.tokens], uncopied=shard.tokens))
        tally.rows += documents
        if not previous and shard.index_path is None:
            record(tally.remarks, _UNMARKED if spec.encoder else _NO_MARKS, number, "")
        if (described := f"token shards ({shard.format}'s; a document is a row)") not in tally.formats:
            tally.formats.append(described)
    return tally


def _edges(origin: Origin, shard: Shard, spec: EntrySpec) -> Iterator[NDArray[np.int64]]:
    """Between documents: by the index, or else after each end token and before each begin token."""
    tokens, encoder = _array_of(origin), None if shard.index_path else spec.encoder
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        signals.leave_if_stopped()
        block = tokens[start : start + _BLOCK_TOKENS]
        _check_vocabulary(shard, block, start, spec.vocab_size)
        if encoder:
            edges = np.flatnonzero(block == encoder.end_token) + 1
            if encoder.opening and encoder.opening[0] != encoder.end_token:
                edges = np.union1d(edges, np.flatnonzero(block == encoder.opening[0]))
            yield start + edges
    if shard.index_path:
        yield from indexed_starts(shard)


def _check_vocabulary(shard: Shard, block: NDArray[Any], start: int, size: int) -> None:
    if int(block.min()) >= 0 and int(block.max()) < size:
        return
    wide = block.astype(np.int64)
    place = int(np.argmax((wide < 0) | (wide >= size)))
    byte = shard.offset + (start + place) * block.itemsize
    raise InputError(
        f"{shard.path}, token {start + place:,} (byte {byte:,}): the token id {block[place]} is outside the model's "
        f"vocabulary of {size:,} (0 to {size - 1}).",
        f"Use the model and the tokenizer that the shards were made for. This one was read as {shard.format}'s.",
    )
