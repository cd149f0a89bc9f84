"""Prepared data for a person to check: the spread of lengths, and examples with what is supervised."""

import itertools
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from onward.engine.examples import IGNORED, Example
from onward.engine.lengths import AnyLengths, examples_by_length

_BINS = 10


class Bin(NamedTuple):
    shortest: int
    longest: int
    examples: int


class TokenSpan(NamedTuple):
    text: str
    supervised: bool


def histogram(lengths: AnyLengths) -> list[Bin]:
    examples = examples_by_length(lengths)
    shortest, longest = min(examples), max(examples)
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((np.array(list(examples)) - shortest) // width, list(examples.values()))
    starts = range(shortest, longest + 1, width)
    return [Bin(start, min(start + width - 1, longest), int(n)) for start, n in zip(starts, counts, strict=True)]


def documents(example: Example) -> list[Example]:
    """Each of the example's documents as an example of its own."""
    starts = np.cumsum(example.segment_lengths[:-1], dtype=np.int64)
    parts = zip(np.split(example.input_ids, starts), np.split(example.labels, starts), strict=True)
    return [Example(ids, labels, (len(ids),)) for ids, labels in parts]


def token_spans(example: Example, tokenizer: PreTrainedTokenizerBase | None, *, classify: bool) -> list[TokenSpan]:
    """The example's text, cut where supervision starts or stops. Without a tokenizer for it, its ids."""
    ids = example.input_ids.tolist()
    supervised = [False] * len(ids) if classify else (example.labels != IGNORED).tolist()
    if tokenizer is not None and max(ids) >= len(tokenizer):
        tokenizer = None  # ready-made ids, from another tokenizer
    result, end, shown = [], 0, ""
    for learnt, run in itertools.groupby(supervised):
        end += len(list(run))
        # From the start each time, since a span decoded alone can lose its first space or split a character.
        text = _decode(ids[:end], tokenizer).rstrip("\ufffd" if end < len(ids) else "")
        result.append(TokenSpan(text[len(shown) :], learnt))
        shown = text
    return [span for span in result if span.text]


def _decode(ids: list[int], tokenizer: PreTrainedTokenizerBase | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
