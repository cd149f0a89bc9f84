"""The services' and the trainers' spellings of a chat, as the messages that templates expect."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onward.data.chat.parts import (
    DETAIL_KEYS,
    MARK_KEYS,
    MessagePart,
    read_content,
    read_mark,
    read_part,
    read_result,
    read_text,
    result_text,
    vertex_parts,
)
from onward.data.chat.tools import first_of, read_calls
from onward.data.rows import BadRow, SkipRow, folded
from onward.data.values import as_list, as_number, has_content, is_missing, json_in_cell

Message = dict[str, Any]

# Finding a reply renders the whole chat, so the work grows with the square of this.
MAX_TURNS = 1000

_SPELLINGS = {
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bard bing function_call tool_call",
    "tool": "tool observation function ipython function_response tool_response",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_KEYS = ("role", "from", "author")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_CALL_KEYS = ("tool_calls", "toolcalls", "function_call")
_CONTENT_KEYS = frozenset(("content", "value", "parts", "refusal", "tool_responses", *_CALL_KEYS, *_REASONING_KEYS))
_MEDIA_KEYS = frozenset(("image", "images", "audio", "video"))
_READ_KEYS = _CONTENT_KEYS.union(_ROLE_KEYS, MARK_KEYS, ("eot", "prefix", "ipython"))
# The items of OpenAI's Responses API that have no role.
_ITEM_ROLES = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}
# The keys of one object that holds a question and its reply.
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("query", "response"), ("input", "output"))
_INLINE_RESULT = re.compile(r"</tool_call>\s*<tool_response>")


class Turn(NamedTuple):
    message: Message
    learn: bool | None  # None where the turn has no weight


@dataclass
class _Draft:
    """A turn, to which later messages may still add."""

    role: str
    what: str
    learn: bool | None
    others: Message  # keys such as `name` and `tool_call_id`, which are the template's to use
    text: str | None = None
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)
    unfinished: bool = False

    def turn(self) -> Turn:
        message = {**self.others, "role": self.role, "content": self.text if self.calls else self.text or ""}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return Turn(message, self.learn)


def read_turns(items: list[Any]) -> list[Turn]:
    if len(items) > MAX_TURNS:
        raise BadRow(f"the chat has {len(items):,} turns, over the limit of {MAX_TURNS:,}", "Split it.")
    drafts: list[_Draft] = []
    for number, item in enumerate(items, 1):
        for draft in _read_item(json_in_cell(item), f"turn {number}"):
            if drafts and _continues(drafts[-1], draft):
                _extend(drafts[-1], draft)
            else:
                drafts.append(draft)
    for draft, following in zip(drafts, [*drafts[1:], None], strict=False):
        if draft.role == "assistant" and draft.learn is not False:
            _check_reply(draft, following)
    return [draft.turn() for draft in drafts]


def said(role: str, text: str) -> Turn:
    return Turn({"role": role, "content": text}, None)


def role_of(item: Any) -> str | None:
    """None unless the item is plainly a turn of a chat."""
    if not isinstance(item, Mapping):
        return None
    known = {folded(key): value for key, value in item.items()}
    if _CONTENT_KEYS.isdisjoint(known) or first_of(known, _ROLE_KEYS) is None:
        return _ITEM_ROLES.get(str(known.get("type")))
    return _ROLES.get(folded(first_of(known, _ROLE_KEYS)))


def has_words(value: Any) -> bool:
    """Like `has_content`, but false also for turns that have nothing but their roles."""
    items = json_in_cell(value)
    if isinstance(items, list) and all(map(role_of, items)):
        return any(has_content(item) for turn in items for key, item in turn.items() if folded(key) not in _ROLE_KEYS)
    return has_content(value)


def _read_item(item: Any, what: str) -> Iterator[_Draft]:
    if not isinstance(item, Mapping):
        raise BadRow(f"{what} should be an object with a role and content, but is {reprlib.repr(item)}")
    given = {key: value for key, value in item.items() if not is_missing(value)}
    known = {folded(key): value for key, value in given.items()}
    spelling = folded(first_of(known, _ROLE_KEYS) or ("user" if "parts" in known else ""))
    learn = None if MARK_KEYS.isdisjoint(known) else read_mark(known, what)
    if _ROLES.get(spelling) == "assistant":
        learn = _with_label(known, learn, what)
    if not spelling:
        yield from _read_without_role(known, learn, what)
        return
    if spelling not in _ROLES:
        raise SkipRow(f"the unknown role {reprlib.repr(spelling)}")
    if _CONTENT_KEYS.isdisjoint(known) and _CONTENT_KEYS.isdisjoint(map(folded, item)):
        raise BadRow(f"{what} has no content; its keys are: {', '.join(map(str, item))}")
    if any(known[key] and has_content(known[key]) for key in _MEDIA_KEYS.intersection(known)):
        raise SkipRow("images, audio or video, which onward does not train on")

    others = {key: value for key, value in given.items() if folded(key) not in _READ_KEYS}
    drafts = _drafts(_ROLES[spelling], _pieces(known, spelling, what), learn, others, what)
    if details := first_of(known, DETAIL_KEYS):
        for draft in drafts:
            draft.learn = _mark_of_details(as_list(details, f"the train_detail of {what}"), draft)
    drafts[-1].unfinished = as_number(known.get("eot", 1)) == 0 or as_number(known.get("prefix", 0)) == 1
    yield from drafts


def _with_label(known: Mapping[str, Any], learn: bool | None, what: str) -> bool | None:
    """A reply's `label` may also be a topic or a rating, so only false says that it is not to be learnt."""
    if learn is None and as_number(known.get("mask")) in (0, 1):
        raise BadRow(
            f"{what} has a mask, which some trainers set on the turns to learn and others on the turns to leave out",
            "Rename it to train if true means that the turn is learnt, or to masked if it means that it is not.",
        )
    return False if folded(known.get("label")) == "false" else learn


def _read_without_role(known: Mapping[str, Any], learn: bool | None, what: str) -> Iterator[_Draft]:
    if role := _ITEM_ROLES.get(str(known.get("type"))):
        part = {key: value for key, value in known.items() if key not in MARK_KEYS}
        yield from _drafts(role, read_part(part, what), learn, {}, what)
        return
    keys = next((keys for keys in _EXCHANGES if keys[0] in known), None)
    if keys is None or not known.keys() <= {*keys, "system", *MARK_KEYS}:
        raise BadRow(f"{what} has no role", 'Give each turn "role" and "content", or "from" and "value".')
    if known.get("system"):
        yield from _drafts("system", read_content(known["system"], what), None, {}, what)
    yield from _drafts("user", read_content(known[keys[0]], what), None, {}, what)
    if keys[1] in known:
        yield from _drafts("assistant", read_content(known[keys[1]], what), learn, {}, what)


def _pieces(known: Mapping[str, Any], spelling: str, what: str) -> list[MessagePart]:
    content = known.get("content", known.get("value"))
    if "parts" in known and content is None:
        pieces = read_content(vertex_parts(known["parts"], what), what)
    elif content is None:
        pieces = []
    elif content and (spelling in _CALLING_ROLES or (known.get("ipython") and _spells_call(content))):
        calls = read_text(content, what) if known.get("ipython") else content
        pieces = [MessagePart("text", ""), MessagePart("calls", read_calls(calls, what))]
    elif _ROLES[spelling] == "tool" and not _holds_results(content):
        pieces = [MessagePart("text", result_text(content, what))]
    else:
        pieces = read_content(content, what)
    if len(known) == 2 and content is not None:
        return pieces

    if known.get("channel") == "analysis" and "recipient" not in known:  # as gpt-oss spells its reasoning
        pieces = [MessagePart("reasoning", piece.value) if piece.kind == "text" else piece for piece in pieces]
    if known.get("refusal") and not content:
        pieces += read_content(known["refusal"], what)
    thought = first_of(known, _REASONING_KEYS)
    if isinstance(known.get("thought"), str) and isinstance(content, str) and thought == known["thought"]:
        thought = None if thought in content else thought  # agents' logs repeat a part of the content there
    if thought and not any(piece == ("reasoning", thought) for piece in pieces):
        pieces.insert(0, MessagePart("reasoning", read_text(thought, f"the reasoning of {what}")))
    calls = [MessagePart("calls", read_calls(known[key], what)) for key in _CALL_KEYS if known.get(key)]
    responses = as_list(known.get("tool_responses"), f"the tool responses of {what}")
    results = [read_result(response, what) for response in responses]
    if calls and results:  # Gemma 4's message, whose text is the answer that follows the results
        answer = [piece for piece in pieces if piece.kind == "text"]
        return [piece for piece in pieces if piece.kind != "text"] + calls + results + answer
    return pieces + calls + results


def _spells_call(content: Any) -> bool:
    """torchtune's `ipython` marks a call in any syntax. Only one in JSON can be given to a template as a call."""
    try:
        return bool(read_calls(read_text(content, "a call"), "a call"))
    except BadRow:
        return False


def _holds_results(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    try:
        return any(piece.kind == "result" for piece in read_content(content, "a result"))
    except (BadRow, SkipRow):
        return False


def _drafts(role: str, pieces: list[MessagePart], learn: bool | None, others: Message, what: str) -> list[_Draft]:
    """A tool's result is a turn of its own, whoever's message holds it."""
    drafts: list[_Draft] = []
    draft = None
    for kind, value in pieces:
        if kind == "result":
            drafts.append(_Draft("tool", what, None, value, value["content"]))
            draft = None
            continue
        if draft is None:
            draft = _Draft(role, what, learn, others)
            drafts.append(draft)
        if kind == "text":
            draft.text = (draft.text or "") + value
        elif kind == "reasoning":
            draft.reasoning += value
        else:
            draft.calls += value
    if len(drafts) > 1:
        drafts = [one for one in drafts if one.role == "tool" or one.text or one.reasoning or one.calls]
    return drafts or [_Draft(role, what, learn, others)]


def _mark_of_details(details: list[Any], draft: _Draft) -> bool | None:
    """Axolotl marks ranges of a turn's characters, with their ends included, and learns none outside them."""
    if not details:
        return draft.learn
    try:
        ranges = sorted((one["begin_offset"], one["end_offset"]) for one in details if read_mark(one, draft.what))
        reached = 0
        for start, end in ranges:
            reached = max(reached, end + 1) if start <= reached else reached
    except (AttributeError, KeyError, TypeError):
        raise BadRow(f"the train_detail of {draft.what} should list begin_offset, end_offset and train") from None
    if ranges and reached < len(draft.text or ""):
        raise BadRow(
            f"the train_detail of {draft.what} marks only a part of it to be learnt",
            "A turn is learnt whole. Mark it with train, or write the chat out as segments with labels.",
        )
    return bool(ranges)


def _continues(turn: _Draft, more: _Draft) -> bool:
    """Whether a message is more of the reply before it. Two finished texts are two turns, as templates write them."""
    if turn.role != "assistant" or more.role != "assistant":
        return False
    if turn.unfinished or (turn.reasoning and not turn.text and not turn.calls):
        return True
    if turn.calls:
        return bool(more.calls) and not more.text
    return bool(more.calls) or (bool(more.reasoning) and not more.text)


def _extend(turn: _Draft, more: _Draft) -> None:
    # ms-swift marks a run of calls on the first of them.
    inherits = more.learn is None and bool(turn.calls) and not more.text
    if (turn.learn is False) != (more.learn is False) and not inherits:
        raise BadRow(
            f"{turn.what} and {more.what} are one reply, and only one of them is marked as not to be learnt",
            "A reply is learnt whole. Give all its messages the same mark.",
        )
    if turn.text and more.text:
        turn.text += more.text if turn.unfinished else f"\n\n{more.text}"
    elif more.text or turn.text is None:
        turn.text = more.text
    turn.reasoning = "\n\n".join(filter(None, (turn.reasoning, more.reasoning)))
    turn.calls += more.calls
    turn.others = turn.others | more.others
    turn.unfinished = more.unfinished


def _check_reply(reply: _Draft, following: _Draft | None) -> None:
    if reply.unfinished and not reply.calls and (following is None or following.role != "tool"):
        raise BadRow(
            f"{reply.what} is marked as unfinished, by prefix or eot, and no message completes it",
            "Add the rest of the reply, or remove the mark: an end token would be learnt in its middle.",
        )
    if reply.text and _INLINE_RESULT.search(reply.text):
        raise BadRow(
            f"{reply.what} holds a tool's result, in <tool_response>, which would be learnt as the assistant's words",
            'Give the result a turn of its own, with the role "tool".',
        )
