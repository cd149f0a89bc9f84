"""Prompts, their replies and whole chats, with the fields that stand beside them, as text to learn."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from onward.data.chat.messages import Turn, read_turns, role_of, said
from onward.data.chat.parts import are_text_parts, read_text, vertex_parts
from onward.data.chat.tools import read_tools
from onward.data.formats.records import Chat, Context, Marked, Prompt, Values
from onward.data.rows import BadRow, SkipRow, folded
from onward.data.values import as_list, as_number, as_text, has_content, is_empty, json_in_cell, transposed, unpacked

Side = str | list[Turn]

# The roles of the fields that only a chat template can write.
CHAT_ROLES = ("system", "tools", "tool_config", "history", "reasoning", "chat_template_kwargs", "enable_thinking")

_UNLIKELY_BY_CHANCE = 16  # characters
_REASONING_MODES = ("on", "off", "none", "low", "medium", "high")
_PYTHON_TURNS = re.compile(r"\s*\[\s*\{'(role|from|content|value)':.*\}\s*\]\s*", re.DOTALL)


class Exchange(NamedTuple):
    """A prompt and the reply to learn, each as text or as turns."""

    prompt: Side
    reply: Side
    implicit: bool = False  # the two were cut from one text, so nothing goes between them


def read_side(value: Any, what: str) -> Side:
    """Text that spells turns in JSON is those turns, as a table has no other way to hold them."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return as_text(value, what)
    items = transposed(json_in_cell(value))
    if role_of(items):
        items = [items]
    if isinstance(items, list) and items:
        parsed = [json_in_cell(item) for item in items]
        if all(map(role_of, parsed)) or (not isinstance(value, str) and any(map(_is_meant_as_turn, parsed))):
            return read_turns(parsed)
        if are_text_parts(items) and all("type" in part for part in items):
            return read_text(items, what)
    if isinstance(value, str):
        if _PYTHON_TURNS.fullmatch(value) and ("'role':" in value or "'from':" in value):
            unpacked(value, what)  # refuses it, with the remedy
    elif isinstance(value, Mapping | list) and value:
        raise BadRow(
            f"{what} should be text or messages, but is {reprlib.repr(value)}",
            "To train on a JSON value, write it as text with json.dumps.",
        )
    return "" if value == [] else as_text(value, what)


def _is_meant_as_turn(item: Any) -> bool:
    return bool(role_of(item)) or (isinstance(item, Mapping) and not item.keys().isdisjoint(("role", "from")))


def read_prompt(values: Values) -> Side:
    """The row's instruction, its passages, the prompt and its input, each a blank line from the next."""
    prompt = read_side(values["prompt"], "the prompt")
    if isinstance(prompt, list) or not any(map(values.get, ("instruction", "context", "input"))):
        return prompt
    before = [text for text in _background(values) if not _holds(prompt, text)]
    after = as_text(values.get("input"), "the input")
    return _paragraphs([*before, prompt, "" if _holds(prompt, after) else after])


def read_instruction(values: Values) -> str:
    """Alpaca's prompt, where the passages follow the instruction."""
    instruction, given = (as_text(values.get(role), f"the {role}") for role in ("instruction", "input"))
    return _paragraphs([instruction, given, *(text for text in _passages(values) if text != given)])


def _holds(whole: str, part: str) -> bool:
    """Whether a prompt was made with a field's text. A short text may be there by chance, unless it ends a line."""
    part = part.strip()
    return part in whole and (len(part) >= _UNLIKELY_BY_CHANCE or f"{part}\n" in f"{whole}\n")


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _background(values: Values) -> list[str]:
    return [as_text(values.get("instruction"), "the instruction"), *_passages(values)]


def _passages(values: Values) -> list[str]:
    texts = []
    for value in values.get("context") or ():
        items = json_in_cell(value)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            texts += [as_text(item, "the context") for item in items]
        elif isinstance(documents := transposed(items), list) and all(map(_is_document, documents)):
            texts += [as_text(one.get(key), "the context") for one in documents for key in ("title", "text")]
        elif isinstance(value, Mapping | list):
            raise BadRow(
                "the context should be text or a list of texts, but holds an object",
                "Write it as text, or leave it out by naming the prompt with prompt_field or messages_field.",
            )
        else:
            texts.append(as_text(value, "the context"))
    return texts


def _is_document(item: Any) -> bool:
    return isinstance(item, Mapping) and "text" in item and item.keys() <= {"id", "title", "text"}


def as_turns(side: Side, role: str) -> list[Turn]:
    return side if isinstance(side, list) else [said(role, side)]


def text_of(turns: list[Turn]) -> str:
    return "\n".join(turn.message.get(key) or "" for turn in turns for key in ("reasoning_content", "content"))


def after_prompt(reply: list[Turn], prompt: list[Turn]) -> list[Turn]:
    """The turns given as a reply may start with the prompt, or with its last turns."""
    if reply and reply[0].message["role"] != "assistant":
        for length in range(min(len(prompt), len(reply)), 0, -1):
            if _same(reply[:length], prompt[-length:]):
                return reply[length:]
    return reply


def _same(turns: list[Turn], others: list[Turn]) -> bool:
    return [turn.message for turn in turns] == [turn.message for turn in others]


def at_last_reply(turns: list[Turn]) -> Exchange:
    """The last reply is all that follows the user's last turn, with its tool calls."""
    cut = max((number for number, turn in enumerate(turns, 1) if turn.message["role"] == "user"), default=0)
    return Exchange(turns[:cut], turns[cut:])


def written(exchange: Exchange, values: Values, context: Context) -> Marked | Chat | Prompt:
    """As a chat wherever the row or the settings hold something that only a chat can, and else as plain text."""
    prompt, reply, implicit = exchange
    if isinstance(prompt, list) or isinstance(reply, list):
        asked = as_turns(prompt, "user")
        if context.train_on != "all":
            asked = [turn._replace(learn=False) for turn in asked]
        turns = [*asked, *as_turns(reply, "assistant")]
        return written_chat(turns, values, context, background=isinstance(prompt, list))

    needs = [role for role in CHAT_ROLES if values.get(role) is not None and has_content(values[role])]
    if "reasoning" in needs and _holds(reply, _reasoning(values)):
        needs.remove("reasoning")
    if needs or context.system_prompt:
        cause = f"the row's {needs[0]}" if needs else "system_prompt"
        if context.template is None:
            remedy = "put the field's text into the prompt or the completion" if needs else "remove system_prompt"
            raise BadRow(
                f"only a chat template can write {cause}, and the tokenizer has no chat template",
                f"{context.template_remedy}, or {remedy}.",
            )
        if implicit:
            raise BadRow(
                f"only a chat can hold {cause}, and the row's prompt and reply are one text",
                "Give the prompt a field of its own, or give the row as messages.",
            )
    elif context.template is None or implicit or not (values.get("as_chat") or values.get("among_chats")):
        return _plain(prompt, reply, implicit, context)
    elif not values.get("as_chat"):
        context.remark("plain prompts written as chats, since other rows of their file need the chat template")
    return written_chat([said("user", prompt), said("assistant", reply)], values, context, background=False)


def _plain(prompt: str, completion: str, implicit: bool, context: Context) -> Marked | Prompt:
    if not completion.strip() and not context.asks:
        raise SkipRow("an empty completion")
    if prompt and not implicit:
        if context.prompt_separator is not None:
            prompt += context.prompt_separator
        elif not prompt[-1].isspace() and not completion[:1].isspace():
            prompt += "\n"
    if context.asks:
        return Prompt(prompt, None, completion if completion.strip() else None)
    text = prompt + completion
    return Marked(text, [(0 if context.train_on == "all" else len(prompt), len(text))])


def written_chat(turns: list[Turn], values: Values, context: Context, *, background: bool = True) -> Chat | Prompt:
    """`background` is false where the row's instruction and passages are in the prompt already."""
    if context.template is None:
        raise BadRow("the row is a chat, and the tokenizer has no chat template", f"{context.template_remedy}.")
    turns = _with_history(_with_reasoning(turns, values), values)
    if values.get("judged") and context.train_on != "all":
        earlier = len(at_last_reply(turns).prompt)
        turns = [turn._replace(learn=False) if number < earlier else turn for number, turn in enumerate(turns)]
    if turns:
        turns = _with_system(turns, values, context, background)
    tools, kwargs = read_tools(values.get("tools"), values.get("tool_config")), _template_arguments(values, context)
    if context.asks:
        return Prompt(*context.template.ask(turns, tools, context.remark, kwargs))
    documents = context.template.mark(turns, tools, context.train_on, context.remark, kwargs)
    return Chat([Marked(as_text(text, "the chat"), spans) for text, spans in documents])


def _reasoning(values: Values) -> str:
    """Empty where the field only says how the reply was made, as a switch or a request's options."""
    value = values.get("reasoning")
    parsed = json_in_cell(value)
    if not has_content(value) or as_number(value) is not None or folded(value) in _REASONING_MODES:
        return ""
    if isinstance(parsed, Mapping) and not parsed.keys().isdisjoint(("effort", "budget_tokens")):
        return ""
    if isinstance(parsed, list) and all(isinstance(step, str) for step in parsed):
        return "\n".join(as_text(step, "the reasoning") for step in parsed)
    return read_text(value, "the reasoning")


def _with_reasoning(turns: list[Turn], values: Values) -> list[Turn]:
    reasoning = _reasoning(values)
    if not reasoning:
        return turns
    replies = [number for number, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    if not replies or _holds(text_of(turns), reasoning):
        return turns
    last = turns[replies[-1]]
    if "reasoning_content" in last.message:
        raise BadRow("the row has a field of reasoning, and its last reply has other reasoning", "Remove one of them.")
    last = last._replace(message={**last.message, "reasoning_content": reasoning})
    return [*turns[: replies[-1]], last, *turns[replies[-1] + 1 :]]


def _with_history(turns: list[Turn], values: Values) -> list[Turn]:
    items: list[Any] = []
    for item in as_list(values.get("history"), "the history"):
        if isinstance(item, list | tuple) and len(item) == 2:
            items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, Mapping):
            items.append(item)
        else:
            raise BadRow("the history should be a list of [instruction, output] pairs, or of messages")
    if not items:
        return turns
    history = read_turns(items)
    opening = 1 if turns and turns[0].message["role"] == "system" else 0
    if _same(turns[opening : opening + len(history)], history) and len(turns) - opening > len(history):
        return turns
    return [*turns[:opening], *history, *turns[opening:]]


def _with_system(turns: list[Turn], values: Values, context: Context, background: bool) -> list[Turn]:
    first = turns[0].message
    own = first["content"] if first["role"] == "system" else ""
    system = _system_text(values.get("system"))
    if own and system.strip() not in own:  # as in LLaMA-Factory and ms-swift, the turn wins
        context.remark("system fields left out, since the chat has a system turn of its own")
    if not system and first["role"] != "developer":
        system = context.system_prompt or ""
    system = own or system
    if background and (values.get("instruction") or values.get("context")):
        shown = f"{system}\n{text_of(turns)}"
        system = _paragraphs([system, *(text for text in _background(values) if not _holds(shown, text))])
    if system == own:
        return turns
    if first["role"] == "system":
        return [turns[0]._replace(message={**first, "content": system}), *turns[1:]]
    return [said("system", system), *turns]


def _system_text(value: Any) -> str:
    """Text, Bedrock's and Anthropic's list of parts, or Vertex AI's object with `parts`."""
    if not has_content(value):
        return ""
    parsed = json_in_cell(value)
    if isinstance(parsed, Mapping) and "parts" in parsed:
        parsed = vertex_parts(parsed["parts"], "the system prompt")
    elif role_of(parsed) == "system":
        parsed = parsed.get("content", parsed.get("value"))
    else:
        parsed = transposed(parsed) if are_text_parts(transposed(parsed)) else value
    return read_text(parsed, "the system prompt")


def _template_arguments(values: Values, context: Context) -> Mapping[str, Any] | None:
    given = values.get("chat_template_kwargs")
    own = unpacked(given, "chat_template_kwargs") if has_content(given) else {}
    if not isinstance(own, Mapping):
        raise BadRow('chat_template_kwargs should be an object, such as {"enable_thinking": false}')
    own = {key: value for key, value in own.items() if value is not None}  # Parquet gives each row every key
    if not is_empty(values.get("enable_thinking")):
        if as_number(values["enable_thinking"]) not in (0, 1):
            raise BadRow("enable_thinking should be true or false")
        own.setdefault("enable_thinking", bool(as_number(values["enable_thinking"])))
    if has_content(values.get("reasoning_effort")):
        own.setdefault("reasoning_effort", values["reasoning_effort"])
    return {**(context.chat_template_kwargs or {}), **own} if own else context.chat_template_kwargs
