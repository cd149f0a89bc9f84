"""Rows that are token ids already: which tokens are supervised, which are padding, and where documents start."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward.data.formats.records import Context, DatasetFormat, TokenRow, Tokens, Values
from onward.data.rows import BadRow
from onward.data.values import as_ids, as_list, as_number, is_empty, unpacked
from onward.engine.examples import IGNORED

Ids = NDArray[np.int64]

# A token is supervised only if it has a 1 in each of these that the row has.
_LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask", "train_mask", "action_mask"),
    *("loss_weight", "loss_weights", "loss_scale", "token_weights", "weights"),
)
_SEGMENTS = ("segment_ids", "document_ids", "doc_ids", "sequence_ids", "sequence_id", "seq_idx")


def _token_row(values: Values, context: Context) -> TokenRow:
    ids = as_ids(values["input_ids"], "input_ids")
    real = real_tokens(values, len(ids), context)
    segments = [one for name in _SEGMENTS if (one := _segments(values[name], len(ids))) is not None]
    for numbers in segments:
        if len(numbers) and numbers[0] != 0:
            real &= numbers != 0  # packers that count from 1 give padding a 0
    labels = _labels(values, ids, real, context)
    starts = _document_starts(values, real, segments)
    parts = zip(np.split(ids[real], starts), np.split(labels[real], starts), strict=True)
    documents = [Tokens(*part) for part in parts]
    for document in documents:
        document.labels[:1] = IGNORED
    return TokenRow(documents)


def per_token(values: Values, name: str, count: int) -> Ids | None:
    """The field's whole numbers, one for each token; None if the row lacks the field."""
    if is_empty(values.get(name)):
        return None
    items = as_list(values[name], name)
    if set(map(type, items)) & {bool, float}:  # as masks often are
        items = [int(item) if isinstance(item, bool | float) and item % 1 == 0 else item for item in items]
    numbers = as_ids(items, name)
    if len(numbers) != count:
        raise BadRow(f"there are {count} input_ids but {len(numbers)} of {name}", "Give one for each token.")
    return numbers


def real_tokens(values: Values, count: int, context: Context) -> NDArray[np.bool_]:
    """Those that attention_mask does not show to be padding."""
    attention = per_token(values, "attention_mask", count)
    if attention is None:
        return np.ones(count, dtype=bool)
    if not attention.all():
        context.remark("rows whose padding (attention_mask 0) is removed")
    return attention.astype(bool)


def _labels(values: Values, ids: Ids, real: NDArray[np.bool_], context: Context) -> Ids:
    given = per_token(values, "labels", len(ids))
    masks = [mask for name in _LOSS_MASKS if (mask := _loss_mask(values, name, len(ids))) is not None]
    if given is not None:
        _check_alignment(ids[real], given[real], context)
    is_marked = given is not None or bool(masks)
    labels = ids.copy() if given is None else given
    for mask in masks:
        labels[~mask] = IGNORED
    if not is_marked and not is_empty(values["prompt_length"]):
        labels[np.flatnonzero(real)[: _prompt_length(values["prompt_length"], len(ids))]] = IGNORED
    if not is_marked and not is_empty(values.get("mask")):
        plain = per_token(values, "mask", len(ids))
        if plain is not None and not np.array_equal(plain != 0, real):
            raise BadRow(
                "the field mask could mark padding, the tokens to learn, or the tokens not to learn",
                "Rename it to attention_mask, or to loss_mask with 1 for each token to learn.",
            )
    return labels


def _loss_mask(values: Values, name: str, count: int) -> NDArray[np.bool_] | None:
    if is_empty(values[name]):
        return None
    value = unpacked(values[name], name)
    weights = [value] * count if isinstance(value, int | float) else as_list(value, name)
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise BadRow(
            f"{name} holds {reprlib.repr(odd[0])}, and onward gives every supervised token the same weight",
            "Use 1 for a token to learn, and 0 for any other.",
        )
    mask = per_token({name: weights}, name, count)
    return None if mask is None else mask.astype(bool)


def _prompt_length(value: Any, count: int) -> int:
    number = as_number(value)
    if number is None or number % 1 or not 0 <= number <= count:
        raise BadRow(f"the prompt's length is {reprlib.repr(value)}, in a row of {count} tokens", "Count it in tokens.")
    return int(number)


def _check_alignment(ids: Ids, labels: Ids, context: Context) -> None:
    """A label is the token at its own place, since the model does the shift."""
    differing = np.count_nonzero((labels != ids)[1:] & (labels[1:] >= 0))
    as_next = np.count_nonzero(labels[:-1] == ids[1:])
    as_previous = np.count_nonzero(labels[1:] == ids[:-1])
    if not differing:
        return
    agreeing = np.count_nonzero(labels == ids)
    if max(as_next, as_previous) > agreeing and 2 * max(as_next, as_previous) >= np.count_nonzero(labels >= 0):
        raise BadRow(
            "the labels are shifted by one place against input_ids, and the model would shift them again",
            "Give labels that line up with input_ids, with -100 where nothing is learnt, or leave labels out.",
        )
    if 2 * differing >= np.count_nonzero(labels[1:] >= 0):
        raise BadRow(
            "the labels are not the tokens of input_ids: they are shifted, or the target of an encoder-decoder model",
            "Put the prompt and the target end to end in input_ids, and copy them to labels with -100 for the prompt.",
        )
    context.remark("rows with a few labels that differ from their tokens, which are learnt as given")


def _segments(value: Any, count: int) -> Ids | None:
    """A document's number for each token. Under the same names, other files only say where a row came from."""
    try:
        numbers = as_ids(value, "the segments")
    except BadRow:
        return None
    return numbers if len(numbers) == count else None


def _document_starts(values: Values, real: NDArray[np.bool_], segments: list[Ids]) -> Ids:
    """Among the tokens that are not padding, the places where a further document starts, by any of the row's marks."""
    count, places = len(real), np.flatnonzero(real)
    starts = np.zeros(len(places), dtype=bool)
    for numbers in (per_token(values, "attention_mask", count), *segments):
        if numbers is not None:
            starts[1:] |= np.diff(numbers[real]) != 0
    positions = per_token(values, "position_ids", count)
    if positions is not None:
        steps = np.diff(positions[real])
        if (steps > 1).any():
            raise BadRow("position_ids skip places, which onward cannot follow", "Count from 0 in each document.")
        starts[1:] |= steps < 1
    for name in ("seq_lengths", "cu_seqlens", "seq_start_id"):
        if is_empty(values[name]):
            continue
        value = unpacked(values[name], name)
        edges = as_ids([value] if isinstance(value, int) else value, name)
        if name == "seq_lengths":
            edges = np.cumsum(edges)
        if name == "seq_start_id":
            edges = np.append(edges, count)
        if not len(edges) or (np.diff(edges, prepend=0) < 0).any() or edges[-1] not in (count, len(places)):
            raise BadRow(f"{name} does not divide the row's {count} tokens into documents")
        counted = places if edges[-1] == count else np.arange(len(places))
        starts[1:] |= np.isin(counted[1:], edges)
    return np.flatnonzero(starts)


def _torchtune_row(values: Values, context: Context) -> TokenRow:
    """Its mask is true for the tokens that are not learnt."""
    ids = as_ids(values["input_ids"], "tokens")
    masked = _loss_mask(values, "mask", len(ids))
    if masked is None:
        raise BadRow("the row has tokens but no mask")
    return _token_row({**values, "input_ids": ids.tolist(), "labels": None, "loss_mask": (~masked).tolist()}, context)


MASK = {"attention_mask": ("attention_mask",)}
_MARKS = {
    **MASK,
    **{name: (name,) for name in (*_LOSS_MASKS, *_SEGMENTS)},
    "labels": ("labels", "label_ids", "target_ids", "shift_labels"),
    "prompt_length": ("prompt_length", "prompt_len", "prompt_lens", "prompt_ids_len"),
    "position_ids": ("position_ids", "input_pos"),
    "seq_lengths": ("seq_lengths", "seq_lens", "seqlens", "sequence_lengths", "document_lengths", "doc_lens"),
    "cu_seqlens": ("cu_seqlens", "cu_seq_lens", "cu_seqlens_q", "cu_seq_lens_q", "cu_doc_lens"),
    "seq_start_id": ("seq_start_id",),
}

TOKEN_IDS = DatasetFormat(
    "token ids",
    "supervised",
    _token_row,
    required={"input_ids": ("input_ids",)},
    optional={**_MARKS, "mask": ("mask",)},
    outranks=("chat", "Alpaca", "prompt and completion", "text", "torchtune's tokens"),
    pretokenized=True,
)
TORCHTUNE_TOKENS = DatasetFormat(
    "torchtune's tokens",
    "supervised",
    _torchtune_row,
    required={"input_ids": ("tokens",), "mask": ("mask",)},
    optional=_MARKS,
    outranks=("chat", "Alpaca", "prompt and completion", "text"),
    pretokenized=True,
)
