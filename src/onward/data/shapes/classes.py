"""Rows with a class, for `task: classify`."""

import re
from typing import Any

from onward.data.rows import SkipRow
from onward.data.shapes.records import Classified, Context, Record, Shape, Values
from onward.data.shapes.token_ids import MASK, read_token_ids
from onward.data.values import as_text

_WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0{1,2}")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")  # as numpy.savetxt writes whole numbers


def as_label(value: Any) -> str:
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
    return Classified(joined_text(values), as_label(values["label"]))


def _labelled_ids(values: Values, context: Context) -> Record:
    return Classified(read_token_ids(values, context).input_ids, as_label(values["label"]))


_LABEL = ("label", "labels", "class", "category", "target", "sentiment", "intent", "topic")

CLASS_SHAPES = (
    Shape(
        "token ids with a class",
        "classes",
        _labelled_ids,
        required={"input_ids": ("input_ids",), "label": _LABEL},
        optional=MASK,
        outranks=("text with a class",),
        pretokenized=True,
    ),
    Shape(
        "text with a class",
        "classes",
        _labelled_text,
        required={"text": ("text", "sentence", "review", "content"), "label": _LABEL},
        optional={},
    ),
)
