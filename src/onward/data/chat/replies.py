"""One reply, after the prompt that would ask for it.

A reply is what the render of the history and the reply adds to the render of the history with the generation prompt,
through its end-of-turn token. Nothing searches a message's text, so a special token spelled out there moves no span.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from onward.data.chat.dialect import USE_CHATML, TemplateDialect, Tools
from onward.data.chat.marks import MARK, mark, throughout, whole_tags_shared, without_marks
from onward.data.chat.messages import Message
from onward.data.encoder import Span
from onward.data.rows import BadRow

_PLACEHOLDER = mark(99_999_999)


class RenderedReply(NamedTuple):
    number: int  # of its message in the chat
    text: str  # from the start of the chat to the reply's end
    start: int
    gaps: list[Span]  # within the reply, and not the model's to write
    closing: str  # the real end token, where the template's is only text; due if a document ends here
    whole: str | None  # the template's render of the chat so far; None if that differs from the prompt
    lacks_prefill: bool  # the generation prompt ends with something that the template leaves out of the reply


def find_reply(
    messages: Sequence[Message], number: int, tools: Tools, dialect: TemplateDialect, goes_on: bool
) -> RenderedReply:
    """`goes_on`: the assistant's turn continues in the next message, so the model must not stop after this one."""
    history, message = messages[:number], messages[number]
    whole = dialect.render([*history, message], tools)
    prompt = dialect.render(history, tools, prompt=True) if history else ""
    text, start, lacks_prefill = whole, len(prompt), False
    if not (history and dialect.has_prompt and whole.startswith(prompt)):
        text, start, lacks_prefill = _after_prompt(history, message, tools, dialect, prompt, whole)
    as_rendered = whole if text == whole else None

    gaps = []
    if "tool_responses" in message:
        first, last = (edge + len(text) - len(whole) for edge in _own_results(history, message, tools, dialect, whole))
        handover = next((stop for stop in dialect.stops if text.startswith(stop, first)), "")
        gaps.append((first + len(handover), last))
    text, closing = dialect.without_trailer(text), ""
    ends_with_results = bool(gaps) and gaps[0][1] >= len(text)

    if goes_on and text.endswith(dialect.ending):
        gaps.append((len(text) - len(dialect.ending), len(text)))
    elif not (goes_on or ends_with_results or text.endswith(tuple(dialect.stops))):
        text, closing = _with_stop(text, message, dialect)
    if "tool_calls" in message and dialect.end_marker in dialect.stops and dialect.end_marker not in str(message):
        # Some templates close the turn after the text, and open another for the calls.
        ends = re.compile(re.escape(dialect.end_marker)).finditer(text, start, len(text) - 1)
        gaps += [found.span() for found in ends]
    return RenderedReply(number, text, start, gaps, closing, as_rendered, lacks_prefill)


def _with_stop(text: str, message: Message, dialect: TemplateDialect) -> tuple[str, str]:
    """For a reply that the template ends with no token at which generation could stop."""
    stop = dialect.call_stop if "tool_calls" in message else dialect.reply_stop
    if not stop:
        raise BadRow(
            "the chat template ends a reply with no token, and the tokenizer has no end token",
            "Set eos_token to one of its tokens.",
        )
    if not dialect.end_marker or not text.endswith(dialect.end_marker):
        return text + stop, ""
    before, found, _ = dialect.trailer.partition(stop)
    return text, before + stop if found else stop


def _after_prompt(
    history: Sequence[Message], message: Message, tools: Tools, dialect: TemplateDialect, prompt: str, whole: str
) -> tuple[str, int, bool]:
    """Where the prompt is not the start of the whole, the two are joined at the last earlier text that both show.

    Mistral writes the system turn only into a question that is last, gpt-oss drops the reasoning behind calls once
    the answer is there, and DeepSeek-R1's prompt opens a thought that no reply shows.
    """
    numbers = itertools.count()
    marked = [one | {"content": throughout(one["content"], numbers)} if one["content"] else one for one in history]
    renders = [
        dialect.render([*marked, message], tools),
        dialect.render([*marked, {"role": "assistant", "content": _PLACEHOLDER}], tools).partition(_PLACEHOLDER)[0],
    ]
    renders.append(dialect.render(marked, tools, prompt=True) if history else "")
    common = set.intersection(*(set(MARK.findall(render)) for render in renders))
    if common:
        joint = max(common, key=renders[2].rindex)
        renders = [render.rpartition(joint)[2] for render in renders]
    following, before_reply, opening = map(without_marks, renders)
    if not (prompt.endswith(opening) and whole.endswith(following)):
        raise BadRow(f"turn {len(history) + 1} cannot be told apart from what the chat template adds", USE_CHATML)

    kept = prompt.removesuffix(opening)
    if not (history and dialect.has_prompt):
        return kept + following, len(kept) + whole_tags_shared(following, before_reply), False
    if following.startswith(opening):
        return kept + following, len(prompt), False
    shared = min(whole_tags_shared(following, opening), whole_tags_shared(following, before_reply))
    return kept + following, len(kept) + shared, True


def _own_results(
    history: Sequence[Message], message: Message, tools: Tools, dialect: TemplateDialect, whole: str
) -> Span:
    """Written twice, a reply's `tool_responses` show both their length and where they end."""
    doubled = dialect.render([*history, message | {"tool_responses": message["tool_responses"] * 2}], tools)
    if len(doubled) <= len(whole):
        raise BadRow(f"the chat template drops tool responses of turn {len(history) + 1}", USE_CHATML)
    end = whole_tags_shared(doubled, whole)
    return end - (len(doubled) - len(whole)), end
