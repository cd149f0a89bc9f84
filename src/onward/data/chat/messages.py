"""OpenAI's, ShareGPT's and LLaMA-Factory's spellings of a chat, as the messages that templates expect."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from onward.data.rows import BadRow, SkipRow, folded
from onward.data.values import as_list, as_text, unpacked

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
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *_WEIGHT_KEYS, *_REASONING_KEYS}


class Turn(NamedTuple):
    message: Message
    learn: bool | None  # None where the turn has no weight


def read_turns(items: list[Any]) -> list[Turn]:
    if len(items) > MAX_TURNS:
        raise BadRow(f"the chat has {len(items):,} turns, over the limit of {MAX_TURNS:,}", "Split it.")
    return [_read_turn(item, f"turn {number}") for number, item in enumerate(items, 1)]


def read_tools(value: Any) -> list[Any] | None:
    tools = [unpacked(tool, "a tool") for tool in as_list(value, "the tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("each tool should be an object with its name and parameters")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _read_turn(item: Any, what: str) -> Turn:
    if not isinstance(item, Mapping):
        raise BadRow(f"{what} should be an object with a role and content, but is {reprlib.repr(item)}")
    known = {folded(key): value for key, value in item.items() if value is not None}
    spelling = folded(known.get("role") or known.get("from") or "")
    if not spelling:
        raise BadRow(f"{what} has no role", 'Give each turn "role" and "content", or "from" and "value".')
    if spelling not in _ROLES:
        raise SkipRow(f"the unknown role {reprlib.repr(spelling)}")
    if not {"content", "value", "tool_calls", "function_call", *_REASONING_KEYS} & set(map(folded, item)):
        raise BadRow(f"{what} has no content; its keys are: {', '.join(map(str, item))}")

    content = known.get("content", known.get("value"))
    if spelling in _CALLING_ROLES and content:
        content = [{"type": "tool_call", "value": content}]
    parts = _read_parts(content, what)
    thought = next((known[key] for key in _REASONING_KEYS if known.get(key)), None)
    parts["reasoning"].append(as_text(thought, f"the reasoning of {what}"))
    parts["calls"] += as_list(known.get("tool_calls"), f"the tool calls of {what}")
    parts["calls"] += [known["function_call"]] if known.get("function_call") else []

    # Keys such as `name` and `tool_call_id` are the template's to use.
    message = {key: value for key, value in item.items() if value is not None and folded(key) not in _READ_KEYS}
    message |= {"role": _ROLES[spelling], "content": "".join(parts["text"])}
    if reasoning := "".join(parts["reasoning"]):
        message["reasoning_content"] = reasoning
    if parts["calls"]:
        message["tool_calls"] = [_read_call(call, what) for call in parts["calls"]]
        if content is None:
            message["content"] = None
    return Turn(message, _read_weight(known, what))


def _read_parts(content: Any, what: str) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": []}
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, Mapping):
            parts["text"].append(as_text(part, f"the content of {what}"))
            continue
        if any(part.get(key) not in (None, 1) for key in _WEIGHT_KEYS):
            raise BadRow(f"a part of {what} has a weight of its own", "Put the weight on the turn: it is learnt whole.")
        kind = str(part.get("type") or "")
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") or (not kind and "text" in part):
            parts["text"].append(as_text(value, f"the content of {what}"))
        elif kind in ("reasoning", "thinking"):
            parts["reasoning"].append(as_text(value, f"the reasoning of {what}"))
        elif kind in ("tool_call", "tool_calls", "function_call", "tool_use"):
            calls = unpacked(part if value is None else value, f"the tool call of {what}")
            parts["calls"] += calls if isinstance(calls, list) else [calls]
        elif kind:
            raise SkipRow(
                f"a content part of the type {reprlib.repr(kind)}: onward trains on text, not images or audio"
            )
        else:
            raise BadRow(f"the content of {what} should be text or typed parts, but holds {reprlib.repr(part)}")
    return parts


def _read_call(call: Any, what: str) -> Message:
    """Arguments stay text or an object, as they came: which of the two is right depends on the template."""
    call = unpacked(call, f"the tool call of {what}")
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"the tool call of {what} has no function name: {reprlib.repr(call)}")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_weight(known: Mapping[str, Any], what: str) -> bool | None:
    weight = next((known[key] for key in _WEIGHT_KEYS if key in known), None)
    if weight not in (None, 0, 1):
        raise BadRow(f"{what} has the weight {reprlib.repr(weight)}", "A turn's weight is 1 (learn it) or 0 (do not).")
    return None if weight is None else bool(weight)
