"""A chat as the documents to learn it from.

Each reply is learnt after the prompt that would ask for it. Replies whose texts continue one another share a
document, so a template that rewrites no earlier turn gives one document, with the text of `apply_chat_template`.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from onward.data.chat.dialect import USE_CHATML, Rejected, TemplateDialect, Tools
from onward.data.chat.fitting import INSTRUCTING_ROLES, Remark, fitted
from onward.data.chat.fixed_date import FIXED_DATE, still_varies, with_fixed_date
from onward.data.chat.marks import around, mark, spans_between, without_marks
from onward.data.chat.messages import Message, Turn
from onward.data.chat.omissions import refuse_omissions
from onward.data.chat.replies import RenderedReply, find_reply
from onward.data.encoder import Span
from onward.data.rows import BadRow, SkipRow
from onward.errors import InputError

Document = tuple[str, list[Span]]

# Qwen's templates, and datasets made for them, take a user turn of this form for a tool's result.
_RESULT_AS_QUESTION = re.compile(r"(\s*<tool_response>)(.*)(</tool_response>\s*)", re.DOTALL)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        named = tokenizer.chat_template
        self._texts: list[str] = list(named.values()) if isinstance(named, dict) else [named]
        self._dialect = functools.lru_cache(maxsize=64)(self._new_dialect)  # every row may have its own arguments
        self.varies = any(map(still_varies, self._texts))
        self.advice: list[str] = []

    def mark(
        self,
        turns: Sequence[Turn],
        tools: Tools,
        train_on: str,
        remark: Remark,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Document]:
        """The chat's documents as the template writes them, each with the spans of it to learn."""
        dialect = self._dialect(bool(tools), json.dumps(dict(kwargs or {}), default=str))
        for key in kwargs or {}:
            if key == "documents" and key not in dialect.variables:
                raise BadRow("the chat template drops the documents", "Put their text into a turn of the chat.")
            if key not in dialect.variables:
                remark(f"chats with the template argument {key!r}, which the chat template never reads")
        chat = _Chat(fitted(turns, dialect, remark), tools or None, dialect, train_on, remark)
        try:
            return chat.documents()
        except Rejected as reason:
            if _is_well_formed(chat.messages):
                raise BadRow(f"the chat template rejects this chat ({reason})", USE_CHATML) from None
            raise SkipRow(f"the chat template rejects it ({reason})") from None

    def ask(
        self, turns: Sequence[Turn], tools: Tools, remark: Remark, kwargs: Mapping[str, Any] | None = None
    ) -> tuple[str, list[Message], str | None]:
        """The text that asks for the chat's last reply, or for a reply after its end; its messages; and that reply."""
        dialect = self._dialect(bool(tools), json.dumps(dict(kwargs or {}), default=str))
        has_reply = bool(turns) and turns[-1].message["role"] == "assistant"
        asked = turns[:-1] if has_reply else turns
        if not any((turn.message["content"] or "").strip() for turn in asked):
            raise SkipRow("no prompt")
        messages = [turn.message for turn in fitted(asked, dialect, remark)]
        try:
            text = dialect.render(messages, tools or None, prompt=True)
            answer = _answer(turns[-1], messages, tools or None, dialect) if has_reply else None
        except Rejected as reason:
            raise SkipRow(f"a chat that the chat template rejects ({reason})") from None
        return text, [turn.message for turn in asked], answer

    def _new_dialect(self, with_tools: bool, kwargs: str) -> TemplateDialect:
        dialect = TemplateDialect(self._tokenizer, with_tools, json.loads(kwargs))
        advice = [self._advice_on_dates(), _advice_on_stopping(dialect)]
        self.advice += [line for line in advice if line and line not in self.advice]
        return dialect

    def _advice_on_dates(self) -> str:
        if self.varies:
            return "the chat template reads the clock or draws at random, so a resume may be refused"
        if any(with_fixed_date(text) != text for text in self._texts):
            return f"the chat template writes {FIXED_DATE} as today's date, so that every resume is exact"
        return ""


def _answer(reply: Turn, history: list[Message], tools: Tools, dialect: TemplateDialect) -> str | None:
    """A tool call has no text but the template's."""
    [(message, _)] = fitted([reply], dialect, lambda _: None)
    if "tool_calls" not in message:
        return str(message["content"]) if (message["content"] or "").strip() else None
    found = find_reply([*history, message], len(history), tools, dialect, goes_on=False)
    return functools.reduce(str.removesuffix, sorted(dialect.all_stops), found.text[found.start :])


def _advice_on_stopping(dialect: TemplateDialect) -> str:
    marker, stop = dialect.end_marker, dialect.reply_stop.strip()
    if not marker:
        return f"the chat template ends a reply with no token, so {stop} is learnt after each"
    if marker not in dialect.stops:
        return f"generation cannot stop at {marker}, with which the chat template ends a reply, so {stop} is added"
    if marker != dialect.eos:
        return (
            f"the chat template ends a reply with {marker}, not with eos_token ({dialect.eos or 'none'}): "
            "make sure that generation stops there"
        )
    return ""


class _Chat:
    def __init__(
        self, turns: Sequence[Turn], tools: Tools, dialect: TemplateDialect, train_on: str, remark: Remark
    ) -> None:
        self.messages = [turn.message for turn in turns]
        self._turns, self._tools, self._dialect, self._remark = turns, tools, dialect, remark
        self._train_on, self._learns_all = train_on, train_on == "all"

    def documents(self) -> list[Document]:
        groups: list[list[RenderedReply]] = []
        for reply in self._replies():
            if groups and reply.text.startswith(groups[-1][-1].text) and reply.start >= len(groups[-1][-1].text):
                groups[-1].append(reply)
            else:
                groups.append([reply])

        documents, done = [], 0
        for group in groups:
            last = group[-1]
            text, count = last.text + last.closing, last.number + 1
            if group is groups[-1] and (whole := self._whole(last)).startswith(text):
                text, count = whole, len(self.messages)
            documents.append(self._document(text, group, done, count))
            done = count
        if self._learns_all and done < len(self.messages):
            whole = self._dialect.render(self.messages, self._tools)
            documents.append(self._document(whole, [], done, len(self.messages)))

        documents = [(text, spans) for text, spans in documents if spans]
        if not documents:
            raise SkipRow("only replies that are empty")
        if len(documents) > 1:
            self._remark("chats learnt as several documents, so that each reply follows the prompt that asks for it")
        return documents

    def _replies(self) -> list[RenderedReply]:
        roles = [message["role"] for message in self.messages]
        replies = []
        for number in self._wanted(roles):
            message = self.messages[number]
            if self._is_empty(message):
                if not self._learns_all:
                    self._remark("empty replies, which are not learnt")
                continue
            awaits_result = "tool_calls" in message and "tool_responses" not in message
            followed = roles[number + 1 : number + 2] == ["assistant"] and not self._is_empty(self.messages[number + 1])
            try:
                reply = find_reply(self.messages, number, self._tools, self._dialect, followed and not awaits_result)
            except Rejected:
                if "user" in roles[:number] or "user" not in roles:
                    raise
                self._dialect.render(self.messages, self._tools)  # raises if the chat as a whole is rejected too
                self._remark("replies before the first question, which the chat template cannot ask for, not learnt")
                continue
            replies.append(reply)
        if any(reply.lacks_prefill for reply in replies):
            self._remark("chats whose replies the chat template writes without the end of its generation prompt")
        return replies

    def _wanted(self, roles: list[str]) -> list[int]:
        """The replies to find. Under `train_on: all` these include the ones to leave out."""
        numbers = [number for number, role in enumerate(roles) if role == "assistant"]
        if roles and self._learns_all:
            return numbers
        if not numbers:
            raise SkipRow("no assistant turn")
        if any(turn.learn and turn.message["role"] != "assistant" for turn in self._turns):
            self._remark("chats with a weight of 1 on a turn that is not the assistant's, which train_on: all learns")
        if self._train_on == "last_response":
            numbers = numbers[-1:]
        numbers = [number for number in numbers if self._turns[number].learn is not False]
        if not numbers:
            raise SkipRow("a weight of 0 on every reply to learn")
        return numbers

    def _is_empty(self, reply: Message) -> bool:
        texts = [reply.get(key) or "" for key in ("content", "reasoning_content", self._dialect.reasoning_key or "")]
        return "tool_calls" not in reply and not "".join(texts).strip()

    def _whole(self, last: RenderedReply) -> str:
        if last.number + 1 == len(self.messages):
            return last.whole or ""
        with contextlib.suppress(Rejected):  # turns after the last reply are not a part of its prompt
            return self._dialect.render(self.messages, self._tools)
        return ""

    def _document(self, text: str, replies: list[RenderedReply], first: int, count: int) -> Document:
        """The text holds `count` messages, of which those before `first` were learnt in earlier documents."""
        learnt = {reply.number for reply in replies if self._turns[reply.number].learn is not False}
        # Where the template's render of the reply rewrites its prompt, the text holds the prompt's own history.
        differs = bool(replies) and replies[-1].whole is None
        checked = replies[-1].number + 1 if replies and (differs or not self._learns_all) else count
        refuse_omissions(self.messages[:checked], self._tools, self._dialect, learnt, differs)

        spans = {reply.number: (reply.start, len(reply.text)) for reply in replies}
        if replies and replies[-1].closing:
            spans[replies[-1].number] = (replies[-1].start, len(replies[-1].text + replies[-1].closing))
        gaps = [gap for reply in replies for gap in reply.gaps]
        results = {number for number in range(checked) if _is_result(self.messages[number])}
        if not self._learns_all:
            gaps += itertools.chain(*self._places(results, checked, differs).values())
            return text, _without(list(spans.values()), gaps)

        others = {number for number in range(first, checked) if self.messages[number]["role"] != "assistant"}
        unwanted = results | {number for number in range(first, checked) if self._turns[number].learn is False}
        opening = sorted(others - results)[:1] if first else []
        places = self._places({*results, *opening, *(unwanted & others)}, checked, differs)
        places |= {number: [span] for number, span in spans.items()}
        gaps += [span for number in unwanted for span in places.get(number, [])]
        starts = [places[number][-1][0] for number in (*opening, *spans) if number in places]
        return text, _without([(min(starts, default=len(text)) if first else 0, len(text))], gaps)

    def _places(self, numbers: Collection[int], count: int, as_prompt: bool) -> dict[int, list[Span]]:
        """Where the render of the first `count` messages holds the texts of those with these numbers."""
        if not numbers:
            return {}
        messages = self.messages[: count - 1 if as_prompt else count]
        marked = [_between_marks(one, number) if number in numbers else one for number, one in enumerate(messages)]
        text = self._dialect.render(marked, self._tools, prompt=as_prompt)
        if self._learns_all and without_marks(text) != self._dialect.render(messages, self._tools, prompt=as_prompt):
            raise BadRow("a turn that is not to be learnt cannot be found in what the chat template writes", USE_CHATML)
        return spans_between(text)


def _is_result(message: Message) -> bool:
    if message["role"] == "user":
        return bool(_RESULT_AS_QUESTION.fullmatch(message["content"]))
    return bool(message["role"] == "tool")


def _between_marks(message: Message, number: int) -> Message:
    wrapped = _RESULT_AS_QUESTION.fullmatch(message["content"]) if message["role"] == "user" else None
    before, text, after = wrapped.groups() if wrapped else ("", message["content"], "")
    return message | {"content": before + around(text, mark(2 * number), mark(2 * number + 1)) + after}


def _without(spans: list[Span], gaps: list[Span]) -> list[Span]:
    kept, gaps = [], sorted(gaps)
    for start, end in spans:
        for gap_start, gap_end in gaps:
            if gap_start < end and gap_end > start:
                kept.append((start, gap_start))
                start = gap_end
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]


def _is_well_formed(messages: Sequence[Message]) -> bool:
    """If a template rejects such a chat, the template is at fault, and skipping would lose sound rows."""
    followers = {"": "user", "user": "assistant", "assistant": "user tool", "tool": "tool assistant user"}
    previous = ""
    for message in messages:
        role = message["role"]
        if role in INSTRUCTING_ROLES:
            continue
        if role not in followers[previous].split():
            return False
        if role != "tool" and not (message["content"] or "").strip() and "tool_calls" not in message:
            return False
        previous = role
    return True


def end_of_turn_tokens(tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any] | None = None) -> list[int]:
    """The tokens with which a reply or a tool call is learnt to end. Empty without a usable template."""
    if not tokenizer.chat_template:
        return []
    stops: set[str] = set()
    # A row may name Llama 3's built-in tools, and its calls then end with another token.
    for with_tools, more in ((False, {}), (True, {}), (True, {"builtin_tools": ["probe"]})):
        with contextlib.suppress(BadRow, InputError):
            stops |= TemplateDialect(tokenizer, with_tools, {**more, **(kwargs or {})}).all_stops
    vocabulary = tokenizer.get_vocab()
    return sorted(vocabulary[stop] for stop in stops if stop in vocabulary)
