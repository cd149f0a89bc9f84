"""Text to token ids, in batches that the tokenizer spreads over the cores."""

import bisect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from onward.checksums import new_checksum
from onward.errors import InputError

Span = tuple[int, int]  # of characters, the end not included

SEGMENT_CHARACTERS = 2**14
_SEAM_CHARACTERS = 48
_WORD_END = re.compile(r"(?<=\S)\s")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix. Bisection finds it, since comparing slices runs at the speed of C."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class Framed(NamedTuple):
    input_ids: NDArray[np.int64]
    token_types: NDArray[np.int64] | None
    length: int  # before truncation


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        # Also switches off the padding and truncation that a tokenizer.json may ask of the backend.
        framed, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        start = next((index for index in range(len(framed)) if framed[index : index + len(bare)] == bare), 0)
        self.opening: list[int] = framed[:start]
        self.closing: list[int] = framed[start + len(bare) :]
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)

    @cached_property
    def end_token(self) -> int:
        token: int | None = self.tokenizer.eos_token_id
        if token is None:
            raise InputError("The tokenizer has no end token.", "Set eos_token to one of its tokens.")
        return token

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        rules = self._backend.to_str() if self._backend else sorted(tokenizer.get_vocab().items())
        options = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        parts = [rules, tokenizer.special_tokens_map, tokenizer.chat_template, self.opening, self.closing]
        parts += [tokenizer.split_special_tokens] if self._backend else [type(tokenizer).__name__, options]
        parts += [tokenizer.truncation_side, tokenizer.model_input_names]
        return new_checksum(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    @cached_property
    def separates_pairs(self) -> bool:
        """Whether the tokenizer puts a token of its own between the two texts of a pair."""
        is_added = self.tokenizer("a", "a", return_special_tokens_mask=True)["special_tokens_mask"]
        return bool(re.search("01+0", "".join(map(str, is_added))))

    def encode_framed(self, texts: Sequence[str | tuple[str, str]], limit: int) -> Iterator[Framed]:
        """Texts and pairs as the tokenizer itself gives them to a classifier, truncated at `limit`."""
        if not texts:
            return
        options: dict[str, Any] = {"return_attention_mask": False, "verbose": False}
        whole = self.tokenizer(list(texts), **options)
        for index, text in enumerate(texts):
            encoded, length = {key: rows[index] for key, rows in whole.items()}, len(whole["input_ids"][index])
            if length > limit:
                cut = self.tokenizer([text], truncation=True, max_length=limit, **options)
                encoded = {key: rows[0][:limit] for key, rows in cut.items()}
                if self._backend:
                    self._backend.no_truncation()  # or it would stay on, and be saved with the tokenizer
            types = np.array(encoded["token_type_ids"], dtype=np.int64) if "token_type_ids" in encoded else None
            yield Framed(np.array(encoded["input_ids"], dtype=np.int64), types, length)

    def encode_marked(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Iterator[tuple[list[int], NDArray[np.bool_]]]:
        """Each text's tokens, and which of them hold a character of its spans."""
        if not self._backend:
            yield from map(self._mark_without_offsets, texts, spans)
            return
        for encoding, wanted in zip(self._backend.encode_batch(texts, add_special_tokens=False), spans, strict=True):
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
            marked = np.zeros(len(starts), dtype=bool)
            for start, end in wanted:
                marked |= (ends > start) & (starts < end)
            yield encoding.ids, marked

    def _mark_without_offsets(self, text: str, spans: Sequence[Span]) -> tuple[list[int], NDArray[np.bool_]]:
        [ids] = self.encode([text])
        marked = np.zeros(len(ids), dtype=bool)
        for start, end in spans:
            before, through = self.encode([text[:start], text[:end]])
            marked[shared_length(before, ids) : len(through)] = True
        return ids, marked

    def segments(self, blocks: Iterable[str]) -> Iterator[tuple[str, int, bool]]:
        """Cut a long text into parts whose tokens, end to end, are those of the whole.

        Gives each part, the tokens to drop from its start, and whether it is the last. A part repeats the end of
        the one before, since many tokenizers treat the start of a text specially.
        """
        rest, repeated = "", 0
        for block in blocks:
            rest += block
            start = 0
            while len(rest) - start > 2 * SEGMENT_CHARACTERS:
                cut, overlap, overlap_tokens = self._seam(rest, start + SEGMENT_CHARACTERS)
                yield rest[start:cut], repeated, False
                start, repeated = cut - overlap, overlap_tokens
            rest = rest[start:]
        yield rest, repeated, True

    def _seam(self, text: str, near: int) -> tuple[int, int, int]:
        """A place from `near` on that no token crosses, with the characters and tokens of the overlap before it."""
        word_ends = [found.start() for found in _WORD_END.finditer(text, near, near + 256)]
        for cut in (*word_ends, *range(near, near + 64)):
            sides = [text[cut - _SEAM_CHARACTERS : cut], text[cut - _SEAM_CHARACTERS : cut + _SEAM_CHARACTERS]]
            before, across = self.encode(sides)
            if across[: len(before)] == before:
                return cut, _SEAM_CHARACTERS, len(before)
        return near, 0, 0
