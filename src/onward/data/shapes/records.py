"""What a row of any shape is turned into, ready for the tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.data.chat.template import ChatTemplate
from onward.data.encoder import Span
from onward.data.rows import LongText

Kind = Literal["text", "supervised", "classes"]


class Marked(NamedTuple):
    """Text with the spans to learn. A template writes its own start and end tokens; other text is given them."""

    text: str
    spans: Sequence[Span]
    templated: bool


class Tokens(NamedTuple):
    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]


class Classified(NamedTuple):
    content: str | NDArray[np.int64]
    label: str


Record = str | LongText | Marked | Tokens | Classified


@dataclass(frozen=True)
class Context:
    """What turning a row into a record takes, beside the row."""

    train_on: str
    template: ChatTemplate | None
    remark: Callable[[str], None]


@dataclass(frozen=True)
class Shape:
    """A kind of row. `required` and `optional` give the usual field names for each role, the likeliest first."""

    name: str
    kind: Kind
    convert: Callable[[Mapping[str, Any], Context], Record]
    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    outranks: tuple[str, ...] = ()  # shapes whose fields are by-products where this one's are present
    pretokenized: bool = False
