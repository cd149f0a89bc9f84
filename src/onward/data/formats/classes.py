"""Rows with a class, for `task: classify`."""

import re
import reprlib
from typing import Any

from onward.data.formats.records import Classified, Context, DatasetFormat, Record, Values
from onward.data.formats.token_ids import MASK, per_token, real_tokens
from onward.data.rows import BadRow, SkipRow
from onward.data.values import as_ids, as_text

_WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0{1,2}")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as numpy.savetxt writes whole numbers
# As a table's cell holds a list: ["a", "b"], [0, 1], 0 1 0 or 0,1,0.
_LIST = re.compile(r"""\[[\d\s.,]*\]|[\[({]\s*["'].*["'],?\s*[\])}]|\[[^\d]*,.*\]|\d\d?( \d\d?)+|[01](, ?[01]){2,}""")


def as_label(value: Any) -> str:
    if isinstance(value, list | tuple | dict) or (isinstance(value, str) and _LIST.fullmatch(value.strip())):
        raise BadRow(
            f"the label is a list, {reprlib.repr(value)}, and task: classify takes one class a row",
            "Give each row a single class, by name or number. Multi-label and one-hot rows are not supported.",
        )
    return label_name(value)


def label_name(value: Any) -> str:
    """One name for 1, 1.0 and "1", so that the format of a file does not change the classes."""
    label = str(value) if isinstance(value, bool) else as_text(value, "the label").strip()
    if not label:
        raise SkipRow("no label")
    if label.lower() in ("true", "false"):
        return label.lower()
    if _SCIENTIFIC.fullmatch(label):
        label = str(float(label))
    return whole[1] if (whole := _WHOLE_WITH_DECIMALS.fullmatch(label)) else label


def joined_text(values: Values) -> str:
    text = "\n".join(filter(None, [as_text(value, "the text") for value in values["text"]]))
    if not text or text.isspace():
        raise SkipRow("no text")
    return text


def _labelled_text(values: Values, context: Context) -> Record:
    joined, label = joined_text(values), as_label(values["label"])
    if len(values["text"]) != 2:
        return Classified(joined, label)
    first, second = (as_text(value, "the text") for value in values["text"])
    return Classified(first, label, second)


def _labelled_pair(values: Values, context: Context) -> Record:
    return _labelled_text({"text": [values["first"], values["second"]], "label": values["label"]}, context)


def _labelled_ids(values: Values, context: Context) -> Record:
    ids = as_ids(values["input_ids"], "input_ids")
    real, types = real_tokens(values, len(ids), context), per_token(values, "token_type_ids", len(ids))
    if types is not None and (types < 0).any():
        raise BadRow("token_type_ids holds a negative number")
    return Classified(ids[real], as_label(values["label"]), token_types=None if types is None else types[real])


LABEL_FIELDS = ("label", "labels", "class", "category", "target", "sentiment", "intent", "topic")
_PAIRS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_1", "text_2"), ("text_a", "text_b")),
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"), ("question", "passage")),
)

CLASS_FORMATS = (
    DatasetFormat(
        "token ids with a class",
        "classes",
        _labelled_ids,
        required={"input_ids": ("input_ids",), "label": LABEL_FIELDS},
        optional={**MASK, "token_type_ids": ("token_type_ids", "segment_ids")},
        outranks=("text with a class", "two texts with a class"),
        pretokenized=True,
    ),
    DatasetFormat(
        "text with a class",
        "classes",
        _labelled_text,
        required={"text": ("text", "sentence", "review", "content"), "label": LABEL_FIELDS},
        optional={},
    ),
    *(
        DatasetFormat(
            "two texts with a class",
            "classes",
            _labelled_pair,
            required={"first": (first,), "second": (second,), "label": LABEL_FIELDS},
            optional={},
        )
        for first, second in _PAIRS
    ),
)
