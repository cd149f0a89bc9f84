"""Numbers put into a chat's texts, to see whether and where a template writes them."""

import re
from collections.abc import Iterator

from onward.data.encoder import Span, shared_length

# Digits pass unchanged through a template's filters, such as trim, upper and tojson.
_PREFIX = "9081726354453627"
MARK = re.compile(_PREFIX + r"\d{8}")
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"

_TAGS = re.compile(f"({TAG})")
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")


def mark(number: int) -> str:
    return f"{_PREFIX}{number:08d}"


def around(text: str, first: str, last: str) -> str:
    """The marks go inside the text's outer white space, so that a template trims it as before."""
    core = text.strip()
    return text.replace(core, first + core + last, 1) if core else text


def throughout(text: str, numbers: Iterator[int]) -> str:
    """Marks each span between tags, since templates cut a text at tags such as </think>."""
    pieces = _TAGS.split(text)
    pieces[::2] = [around(piece, mark(next(numbers)), mark(next(numbers))) for piece in pieces[::2]]
    return "".join(pieces)


def without_marks(text: str) -> str:
    return MARK.sub("", text)


def after_last_mark(text: str) -> str:
    return str(MARK.split(text)[-1])


def spans_between(text: str) -> dict[int, list[Span]]:
    """For each n, what stands between the marks 2n and 2n + 1, as spans of the text without its marks."""
    spans: dict[int, list[Span]] = {}
    start = 0
    for count, found in enumerate(MARK.finditer(text)):
        position = found.start() - count * len(found[0])
        number, closes = divmod(int(found[0].removeprefix(_PREFIX)), 2)
        if closes:
            spans.setdefault(number, []).append((start, position))
        start = position
    return spans


def whole_tags_shared(text: str, prompt: str) -> int:
    """A prompt that ends in <think> shares no "<t" with a reply that starts with <tool_call>."""
    length = shared_length(text, prompt)
    return length if length == len(prompt) else len(_UNFINISHED_TAG.sub("", prompt[:length]))
