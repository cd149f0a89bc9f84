"""What a row of any dataset format is turned into, ready for the tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.data.chat.template import ChatTemplate
from onward.data.encoder import Span
from onward.data.rows import LongText
from onward.settings.tasks import Feedback

FormatKind = Literal["text", "supervised", "classes"]
Values = Mapping[str, Any]  # a row's values by role; "text" is a list, since several fields may be joined


class Marked(NamedTuple):
    """Text with the spans to learn. As a record of its own it is a plain prompt, and is given start and end tokens."""

    text: str
    spans: Sequence[Span]


class Chat(NamedTuple):
    """What a template wrote, with its own start and end tokens. It is one example, of one document or of several."""

    documents: Sequence[Marked]


class Judged(NamedTuple):
    """A chosen and a rejected reply, each behind its prompt, or one reply with a label among its `extras`."""

    sides: Sequence[Marked | Chat]
    extras: Mapping[str, float]


class Prompt(NamedTuple):
    """A row as it is put to a model, with the reply that the row itself gives."""

    text: str
    messages: list[dict[str, Any]] | None  # None for plain text
    answer: str | None


class Tokens(NamedTuple):
    """One document, with a label for each token."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]


class TokenRow(NamedTuple):
    """A row of token ids: one document, or those that a packer put into it."""

    documents: Sequence[Tokens]


class Classified(NamedTuple):
    content: str | NDArray[np.int64]
    label: str
    second: str = ""  # the other text of a pair
    token_types: NDArray[np.int64] | None = None  # of ready-made ids


Record = str | LongText | Marked | Chat | Judged | Prompt | TokenRow | Classified


@dataclass(frozen=True)
class Context:
    """The settings and the chat template with which a row is converted."""

    train_on: str
    template: ChatTemplate | None
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    prompt_separator: str | None = None
    template_remedy: str = "Set chat_template"  # for a row that needs a template where there is none
    asks: bool = False  # gives a `Prompt` in place of text to learn
    feedback: Feedback | None = None  # gives a `Judged` in place of the good reply alone
    remarks: list[str] = field(default_factory=list)  # about the current row, until its reader has counted them

    def remark(self, what: str) -> None:
        self.remarks.append(what)


@dataclass(frozen=True)
class DatasetFormat:
    """A kind of row. `required` and `optional` give the usual field names for each role, the likeliest first."""

    name: str
    kind: FormatKind
    convert: Callable[[Mapping[str, Any], Context], Record]
    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]]
    outranks: tuple[str, ...] = ()  # formats whose fields are by-products where this one's are present
    pretokenized: bool = False


def takes_classes(formats: Sequence[DatasetFormat]) -> bool:
    return formats[0].kind == "classes"
