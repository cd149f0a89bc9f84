"""One chat template with one set of arguments. Rendering small probe chats shows which inputs it supports."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from onward.data.chat.fixed_date import with_fixed_date
from onward.data.chat.marks import MARK, TAG, after_last_mark, mark, whole_tags_shared
from onward.data.chat.messages import Message
from onward.data.rows import BadRow
from onward.errors import InputError

Tools = list[Any] | None

USE_CHATML = "Set chat_template to chatml, which is built in and writes all of a chat, or to another that does."
INLINE = "<think>"  # in place of a key, for a template that takes reasoning in the content alone

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
_RESERVED -= {"documents", "kwargs"}
_CALL_ID = "call00000"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}},
}
_QUESTION, _REPLY, _THOUGHT, _ARGUMENT, _OTHER, _NEXT, _LAST = map(mark, range(7))
_RESULT = {"role": "tool", "content": _OTHER, "tool_call_id": _CALL_ID, "name": "probe"}


class Rejected(Exception):
    """The template raised an error for a chat."""


def _say(role: str, content: str | None, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


class TemplateDialect:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, with_tools: bool, kwargs: Mapping[str, Any]) -> None:
        if reserved := sorted(_RESERVED & set(kwargs)):
            raise BadRow(
                f"chat_template_kwargs holds {reserved[0]}, which is an argument of apply_chat_template itself",
                "Remove it. A row gives its tools in the field tools.",
            )
        self._tokenizer, self._kwargs = tokenizer, kwargs
        self._tools = [_PROBE_TOOL] if with_tools else None
        self._source = with_fixed_date(_chosen_template(tokenizer, self._tools))
        self.eos = str(tokenizer.eos_token or "")
        self.bos = str(tokenizer.bos_token or "")
        self._tokens = {token for token in (*tokenizer.get_added_vocab(), self.eos) if token.strip()}
        self._marker = re.compile("|".join([*map(re.escape, sorted(self._tokens, key=len, reverse=True)), TAG]))

        self._probe_questions()
        self._probe_roles()
        self._probe_calls()
        self._probe_reasoning()
        self._probe_stops()
        self.variables = _variables(self._source)

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool = False) -> str:
        if self._takes_parts:
            messages = [_in_parts(message) for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=self._source,
                **self._kwargs,
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}",
                "Mend it, or set chat_template to another.",
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise Rejected(" ".join(str(error).split())[:200]) from None
        return str(text)

    def call(self, call: Message, arguments: Any) -> Message:
        """The call with these arguments, in the form that the template takes."""
        if self._takes_argument_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def without_trailer(self, text: str) -> str:
        """A chat that ends with a reply, without what the template writes after that reply's end."""
        if text.endswith(self.ending + self.trailer):
            return text.removesuffix(self.trailer)
        return text.removesuffix(self.trailer).rstrip()

    def _attempt(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        try:
            return self.render(messages, self._tools, prompt=prompt)
        except Rejected:
            return ""

    def _answered(self, *messages: Message) -> str:
        return self._attempt([*self._asked, *messages])

    def _probe_questions(self) -> None:
        question = _say("user", _QUESTION)
        # Templates for models that also see images read only typed parts, and some insist on a system turn.
        for opening, takes_parts in (([], False), ([], True), ([_say("system", _OTHER)], False)):
            self._asked, self._takes_parts = [*opening, question], takes_parts
            if _REPLY in self._answered(_say("assistant", _REPLY)).replace(repr(_REPLY), ""):
                break
        else:
            self._asked, self._takes_parts = [question], False
        try:
            text = self.render([*self._asked, _say("assistant", _REPLY)], self._tools)
            prompt = self.render(self._asked, self._tools, prompt=True)
        except Rejected as reason:
            remedy = "Check chat_template_kwargs, or set chat_template to another." if self._kwargs else USE_CHATML
            raise BadRow(f"the chat template rejects even a plain question and reply ({reason})", remedy) from None
        if _REPLY not in text:
            raise BadRow("the chat template does not write the assistant's replies", USE_CHATML)

        self.writes_bos = bool(self.bos) and text.startswith(self.bos)
        self.after_question = text.rpartition(_QUESTION)[2].partition(_REPLY)[0]
        adds_prompt = not self._attempt(self._asked).startswith(prompt)
        # Llama 2 adds none, and needs none: a reply follows [/INST] at once.
        self.has_prompt = adds_prompt or self.after_question.rstrip() == after_last_mark(prompt).rstrip()

        last = text.rpartition(_REPLY)[2]
        longer = self._answered(_say("assistant", _REPLY), _say("user", _NEXT), _say("assistant", _LAST))
        self._between = MARK.split(longer.rpartition(_REPLY)[2])[0] if _REPLY in longer else last
        self.ending = self._ending(last)
        self.trailer = last.removeprefix(self.ending)

    def _ending(self, last: str) -> str:
        """What follows a reply through its end-of-turn token, from what follows the last reply of a chat."""
        # A marker with a word after it opens the next turn.
        markers = [found for found in self._marker.finditer(last) if not last[found.end() :][:1].isalpha()]
        # Phi-3 ends every turn with one token, and the chat with another. gpt-oss has a token for the last turn.
        shared = whole_tags_shared(last, self._between)
        always = [found for found in markers if found.end() <= shared]
        candidates = [found for found in always if found[0] == self.eos]
        candidates += [found for found in reversed(always) if found[0] in self._tokens]
        candidates += [*reversed(always), *markers]
        return last[: candidates[0].end()] if candidates else last.rstrip()

    def _probe_roles(self) -> None:
        question, reply = _say("user", _QUESTION), _say("assistant", _REPLY)
        self.opening_roles, self.later_roles = set(), set()
        for role in ("system", "developer"):
            if _OTHER in self._attempt([_say(role, _OTHER), question], prompt=True):
                self.opening_roles.add(role)
        opening = [_say("system", _OTHER)] if "system" in self.opening_roles else []
        for role in ("system", "developer"):
            text = self._attempt([*opening, question, reply, _say(role, _NEXT), _say("user", _LAST)], prompt=True)
            if _NEXT in text and (_OTHER in text or not opening):
                self.later_roles.add(role)

    def _calling(self, count: int = 1, **more: Any) -> Message:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe"}}
        return {**_say("assistant", ""), "tool_calls": [self.call(call, {"key": _ARGUMENT})] * count, **more}

    def _probe_calls(self) -> None:
        """Arguments are an object unless the template then fails, or prints them as Python does."""
        for takes_text in (False, True):
            self._takes_argument_text = takes_text
            with_empty, with_null = (self._answered(self._calling(content=content)) for content in ("", None))
            written = with_empty + with_null
            if _ARGUMENT in written and repr({"key": _ARGUMENT}) not in written:
                break
        else:
            self._takes_argument_text = False
        # Beside a call, some templates fail for null content, print "None" or leave the turn open. Others need it.
        self.needs_null = _ARGUMENT in with_null and _ARGUMENT not in with_empty
        ends_alike = _ARGUMENT in with_null and after_last_mark(with_null) == after_last_mark(with_empty)
        self.takes_null = ends_alike and with_null.count("None") <= with_empty.count("None")
        responses = [{"name": "probe", "response": _OTHER}]
        writes_responses = _OTHER in self._answered(self._calling(tool_responses=responses))
        self.needs_responses = writes_responses and _OTHER not in self._answered(self._calling(), _RESULT)

    def _probe_reasoning(self) -> None:
        def writes(key: str) -> bool:  # Gemma 4 writes reasoning beside calls alone
            replies = (_say("assistant", _REPLY), self._calling())
            return any(_THOUGHT in self._answered(reply | {key: _THOUGHT}) for reply in replies)

        # A template that writes a think block of its own would put a second one before the reply's.
        inline = self._answered(_say("assistant", f"<think>{_THOUGHT}</think>{_REPLY}")).rpartition(_QUESTION)[2]
        self.keeps_inline = _THOUGHT in inline and inline.count("</think>") <= 1
        self.reasoning_key = next(filter(writes, _REASONING_KEYS), None)
        if self.reasoning_key is None and self.keeps_inline and "think>" in self._source:
            self.reasoning_key = INLINE

    def _probe_stops(self) -> None:
        """`stops` are the tokens at which generation must stop, and none of them stands inside a reply."""
        thought = {self.reasoning_key or "reasoning_content": _THOUGHT}
        null: Message = {"content": None} if self.needs_null else {}
        reply, one_call, two_calls = (
            self.without_trailer(self._answered(message))
            for message in (_say("assistant", _REPLY, **thought), self._calling(**null), self._calling(2, **null))
        )
        inside = set(self._inner_markers(reply))
        self.end_marker = self._last_marker(self.ending)
        self.stops = {self.end_marker} & self._tokens - inside
        inside.update(self._inner_markers(two_calls))
        endings = [text for text in (one_call, two_calls) if _ARGUMENT in text]
        self.stops |= set(map(self._last_marker, endings)) & self._tokens - inside

        # GLM closes no turn: its models stop by writing the token that opens the next one.
        after_call = self._answered(self._calling(**null), _RESULT).removeprefix(one_call)
        self.reply_stop = self.call_stop = self.eos
        if not self.end_marker:
            self.reply_stop = self._opener(self._between.removeprefix(self.ending), inside) or self.eos
            if self.reply_stop != self.eos and _ARGUMENT not in after_call:
                self.call_stop = self._opener(after_call, inside) or self.eos
        self.all_stops = set(self.stops)
        if self.end_marker not in self.stops:
            self.all_stops.add(self.reply_stop.strip())
        if _ARGUMENT in one_call and not one_call.endswith(tuple(self.stops)):
            self.all_stops.add(self.call_stop.strip())
        # OLMo ends earlier replies with another token than the last, and its models write either.
        earlier = self._marker.match(self._between)
        if earlier and earlier[0] in self._tokens - inside and self.end_marker not in self._between:
            self.all_stops.add(earlier[0])

    def _last_marker(self, text: str) -> str:
        markers = self._marker.findall(after_last_mark(text))
        return str(markers[-1]) if markers and text.endswith(markers[-1]) else ""

    def _inner_markers(self, text: str) -> list[str]:
        """Those between the first of a reply's marks and its last."""
        pieces = MARK.split(text.rpartition(_QUESTION)[2])
        return self._marker.findall("".join(pieces[1:-1]))

    def _opener(self, text: str, inside: set[str]) -> str:
        found = self._marker.search(text)
        if found and found[0] in self._tokens - inside and not text[: found.start()].strip():
            return text[: found.end()]
        return ""


def _chosen_template(tokenizer: PreTrainedTokenizerBase, tools: Tools) -> str:
    try:
        return str(tokenizer.get_chat_template(tools=tools))
    except ValueError:
        raise BadRow(
            f"the tokenizer has the chat templates {', '.join(tokenizer.chat_template)}, and none named default",
            "Save the one to use as a file, and set chat_template to its path.",
        ) from None


def _in_parts(message: Message) -> Message:
    if message["content"] is None:
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _variables(source: str) -> set[str]:
    """From the lexer, since the parser would need transformers' own extensions."""
    names, previous = set(), ""
    for _, kind, value in Environment().lex(source):
        if kind == "name" and previous != ".":
            names.add(value)
        previous = value
    return names
