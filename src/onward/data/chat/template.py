"""Where the replies stand in what a chat template writes.

The chat is rendered once as it is, which gives the text. To find a reply, it is rendered again with a mask in that
reply's place: what surrounds the mask is the template's own. Nothing searches the text of a message, so a message
that spells out a special token moves no span, and templates that rewrite earlier turns need no special case.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from onward.data.chat.clock import FIXED_DATE, still_varies, with_fixed_date
from onward.data.chat.messages import Message, Turn
from onward.data.encoder import Span, shared_length
from onward.data.rows import SkipRow
from onward.data.values import unpacked
from onward.errors import InputError

Remark = Callable[[str], None]
Tools = list[Any] | None

# Digits pass unchanged through a template's filters, such as trim, upper and tojson.
_MASK = "9081726354453627"
_ANY_MASK = re.compile(_MASK + r"\d{4}")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_TEXT_PARTS = {"content": "texts of replies", "reasoning_content": "pieces of reasoning"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}},
}


def _mask(number: int) -> str:
    return f"{_MASK}{number:04d}"


def _say(role: str, number: int) -> Message:
    return {"role": role, "content": _mask(number)}


def _is_empty(reply: Message) -> bool:
    return "tool_calls" not in reply and not any((reply.get(key) or "").strip() for key in _TEXT_PARTS)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._end_token = str(tokenizer.eos_token or "")
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, added), _TAG]))
        self._probed = False
        self._takes_null = self._takes_parts = False
        named = tokenizer.chat_template
        self._texts: list[str] = list(named.values()) if isinstance(named, dict) else [named]
        self.varies = any(map(still_varies, self._texts))
        self.advice: list[str] = []

    def mark(
        self,
        turns: Sequence[Turn],
        tools: Tools,
        train_on: str,
        remark: Remark,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[tuple[str, list[Span]]]:
        """The chat's documents as the template writes them, each with the spans of it to learn."""
        if not self._probed:
            self._probe()
        messages = [self._with_fitting_arguments(turn.message) for turn in turns]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not messages or (not replies and train_on != "all"):
            raise SkipRow("no assistant turn")
        text = self._render(messages, tools)
        self._report_dropped_context(messages, tools, text, remark)
        if train_on == "all":
            gaps = {i: self._locate(messages, i, tools, text, remark) for i in replies if not _is_empty(messages[i])}
            unwanted = [gap for index, gap in gaps.items() if gap and turns[index].learn is False]
            edges = [0, *(edge for gap in unwanted for edge in gap), len(text)]
            return [(text, list(zip(edges[::2], edges[1::2], strict=True)))]

        if any(turn.learn and turn.message["role"] != "assistant" for turn in turns):
            remark("chats with a weight of 1 on a turn that is not the assistant's, which only train_on: all learns")
        wanted = replies[-1:] if train_on == "last_response" else replies
        wanted = [index for index in wanted if turns[index].learn is not False]
        if not wanted:
            raise SkipRow("a weight of 0 on every reply to learn")
        spans = [span for index in wanted if (span := self._locate(messages, index, tools, text, remark))]
        if not spans:
            if any("tool_calls" in messages[index] for index in wanted):
                raise SkipRow("only tool calls to learn, and the chat template drops tool calls")
            raise SkipRow("only replies that are empty, or that the chat template drops")
        return [(text, spans)]

    def _render(self, messages: Sequence[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_expected(message) for message in messages],
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=with_fixed_date(self._tokenizer.get_chat_template(tools=tools)),
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}",
                "Mend it, or set chat_template to another.",
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise SkipRow(f"the chat template rejects it ({' '.join(str(error).split())[:200]})") from None
        return str(text)

    def _as_expected(self, message: Message) -> Message:
        content = message["content"]
        if content is None and self._takes_null:
            return message
        return {**message, "content": [{"type": "text", "text": content or ""}] if self._takes_parts else content or ""}

    def _attempt(self, messages: Sequence[Message], tools: Tools = None) -> str:
        try:
            return self._render(messages, tools)
        except SkipRow:
            return ""

    def _probe(self) -> None:
        """Learn the template's habits from a chat of masks."""
        asked = [_say("user", 0)]
        if _mask(0) not in self._attempt(asked):  # templates for models that also see images read only typed parts
            self._takes_parts = True
            self._takes_parts = _mask(0) in self._attempt(asked)
        if not self._attempt(asked):  # some insist on a system turn
            asked.insert(0, _say("system", 4))
        try:
            text = self._attempt([*asked, _say("assistant", 1), _say("user", 2), _say("assistant", 3)])
            text = text or self._render([*asked, _say("assistant", 3)])  # some take one question only
            self._has_prompt = not self._render(asked).startswith(self._render(asked, prompt=True))
        except SkipRow as reason:
            raise InputError(f"A plain question and its reply fail: {reason}.", "Set chat_template.") from None
        if _mask(3) not in text:
            raise InputError("The chat template does not write the assistant's replies.", "Set chat_template.")
        last = text.rpartition(_mask(3))[2]
        between = text.rpartition(_mask(1))[2].partition(_mask(2))[0] if _mask(1) in text else last
        after_both = between[: _whole_tags_shared(last, between)]
        self._always_ends = bool(self._end_token) and self._end_token in after_both
        # What opens the next turn is cut off, unless the last turn has an end token of its own, as in gpt-oss.
        if not (self._marker.match(between) and self._marker.match(last) and len(self._marker.findall(between)) > 1):
            between = after_both
        self._endings = sorted({self._ending(last), self._ending(between)}, key=len, reverse=True)
        self._probe_calls(asked)
        self._probed = True

        if self.varies:
            self.advice.append("the chat template reads the clock or draws at random, so a resume may be refused")
        elif any(with_fixed_date(one) != one for one in self._texts):
            self.advice.append(f"the chat template writes {FIXED_DATE} as today's date, so that every resume is exact")
        ending = self._ending(last)
        if not ending.strip():
            self.advice.append("the chat template ends a reply with no token, so the model will not learn to stop")
        elif not self._end_token or self._end_token not in ending:
            self.advice.append(
                f"the chat template ends a reply with {ending.strip()}, not with eos_token "
                f"({self._end_token or 'none'}): make sure that generation stops there"
            )

    def _ending(self, closing: str) -> str:
        """What follows a reply, up to and with its end-of-turn token."""
        before, end_token, _ = closing.partition(self._end_token) if self._end_token else (closing, "", "")
        # Phi-3 ends a turn with one token and, a line later, the chat with another; Command R ends a turn with two.
        if end_token and (self._always_ends or not any(character.isspace() for character in before.lstrip())):
            return before + end_token
        found = self._marker.search(closing)
        return closing[: found.end()] if found else closing.rstrip() or closing

    def _probe_calls(self, asked: list[Message]) -> None:
        """Most templates want a tool call's arguments as an object, and would quote JSON text a second time."""

        def written(arguments: object, content: str | None = "") -> str:
            call = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": arguments}}
            messages = [*asked, {"role": "assistant", "content": content, "tool_calls": [call]}]
            # A tokenizer may keep a template of its own for chats with tools.
            return self._attempt(messages, [_PROBE_TOOL]) or self._attempt(messages)

        arguments = {"key": _mask(1)}
        as_object, as_text = written(arguments), written(json.dumps(arguments))
        self._takes_argument_text = _mask(1) not in as_object or (
            json.dumps(arguments) in as_text and (as_text == as_object or repr(arguments) in as_object)
        )
        # Beside a call, content stays null unless the template then fails or prints "None".
        self._takes_null = True
        with_null = written(json.dumps(arguments) if self._takes_argument_text else arguments, None)
        self._takes_null = _mask(1) in with_null and with_null.count("None") <= (as_object or as_text).count("None")

    def _with_fitting_arguments(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return {**message, "tool_calls": [self._call(c, c["function"]["arguments"]) for c in message["tool_calls"]]}

    def _call(self, call: Message, arguments: Any) -> Message:
        if not self._takes_argument_text:
            arguments = unpacked(arguments, "the arguments of a tool call")
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _masked(self, message: Message) -> tuple[Message, dict[str, str]]:
        """The message with a mask for each of its parts, and what each mask stands for."""
        masked, parts = dict(message), {}
        for number, (key, part) in enumerate(_TEXT_PARTS.items()):
            if (message.get(key) or "").strip():
                masked[key], parts[_mask(number)] = _mask(number), part
        if calls := message.get("tool_calls"):
            masks = [_mask(number) for number in range(2, len(calls) + 2)]
            masked["tool_calls"] = [self._call(call, {"key": mask}) for call, mask in zip(calls, masks, strict=True)]
            parts |= dict.fromkeys(masks, "tool calls")
        return masked, parts

    def _report_dropped_context(self, messages: list[Message], tools: Tools, text: str, remark: Remark) -> None:
        if _MASK in text:
            raise SkipRow(f"the number {_MASK}, which onward uses to find the replies")
        if tools and self._render(messages) == text:
            remark("lists of tools that the chat template drops")
        others = {_mask(i): message for i, message in enumerate(messages) if message["role"] != "assistant"}
        masked = [{**m, "content": _mask(i)} if _mask(i) in others else m for i, m in enumerate(messages)]
        shown = set(_ANY_MASK.findall(self._render(masked, tools)))
        for mask, message in others.items():
            if mask not in shown:
                remark(f"{message['role']} turns that the chat template drops")

    def _locate(self, messages: list[Message], index: int, tools: Tools, text: str, remark: Remark) -> Span | None:
        if _is_empty(messages[index]):
            remark("empty replies, which are not learnt")
            return None
        masked, parts = self._masked(messages[index])
        variant = self._render([*messages[:index], masked, *messages[index + 1 :]], tools)
        for mask, part in parts.items():
            if mask not in variant:
                remark(f"{part} that the chat template drops")
        if _MASK not in variant:
            return None
        after = _ANY_MASK.split(variant)[-1]
        rest = after[self._closing_length([*messages[:index], masked], tools, after) :]
        latest_start = shared_length(text, variant[: variant.index(_MASK)])
        start, end = min(self._start(messages, index, tools, text), latest_start), len(text) - len(rest)
        if start >= end or not text.endswith(rest):
            raise SkipRow("a reply that cannot be told apart from what the chat template writes around it")
        return start, end

    def _closing_length(self, masked_so_far: list[Message], tools: Tools, after: str) -> int:
        """How much of what follows a reply's last mask is still the reply's."""
        if "tool_calls" not in masked_so_far[-1]:
            for ending in self._endings:
                if after.startswith(ending):
                    return len(ending)
        # A tool call has brackets to close, and perhaps an end-of-turn token of its own.
        as_last = _ANY_MASK.split(self._render(masked_so_far, tools))[-1]
        shared = _whole_tags_shared(as_last, after)
        tokens = [found[-1] for ending in self._endings if (found := self._marker.findall(ending))]
        ends = [start + len(token) for token in tokens if 0 <= (start := after.find(token)) <= shared]
        return min(ends, default=len(after[:shared].rstrip()))

    def _start(self, messages: list[Message], index: int, tools: Tools, text: str) -> int:
        """Where the model would take over: at the end of the prompt that asks for this reply."""
        prompt = self._prompt(messages[:index], tools)
        if text.startswith(prompt):
            return len(prompt)
        # The template has rewritten something, so go by the nearest earlier message that it still shows.
        for earlier in reversed(range(index)):
            masked = [*messages[:earlier], self._masked(messages[earlier])[0], *messages[earlier + 1 :]]
            variant = self._render(masked, tools)
            if _MASK in variant:
                following = _ANY_MASK.split(variant)[-1]
                opening = _ANY_MASK.split(self._prompt(masked[:index], tools))[-1]
                return len(text) - len(following) + _whole_tags_shared(following, opening)
        return _whole_tags_shared(text, prompt)

    def _prompt(self, earlier: list[Message], tools: Tools) -> str:
        if self._has_prompt and earlier:
            return self._render(earlier, tools, prompt=True)
        before = self._render([*earlier, _say("assistant", 9999)], tools).rpartition(_mask(9999))[0]
        # Llama 2's prompt ends with [/INST], and the space after that is the model's to write.
        return before[:-1] if before.endswith(" ") and self._attempt(earlier, tools) == before[:-1] else before


def _whole_tags_shared(text: str, prompt: str) -> int:
    """A prompt that ends in <think> shares no "<t" with a reply that starts with <tool_call>."""
    length = shared_length(text, prompt)
    return length if length == len(prompt) else len(_UNFINISHED_TAG.sub("", prompt[:length]))


def end_of_turn_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens with which the tokenizer's template ends a reply or a tool call. Empty without a usable template."""
    if not tokenizer.chat_template:
        return []
    template, added = ChatTemplate(tokenizer), tokenizer.get_added_vocab()
    try:
        template._probe()
    except InputError:
        return []
    return [number for token, number in added.items() if any(ending.endswith(token) for ending in template._endings)]
