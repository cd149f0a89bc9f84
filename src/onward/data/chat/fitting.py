"""Turns in the form that a template takes, so that it leaves out nothing that it could write."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from onward.data.chat.dialect import INLINE, TemplateDialect
from onward.data.chat.messages import Message, Turn
from onward.data.rows import BadRow
from onward.data.values import unpacked

Remark = Callable[[str], None]

INSTRUCTING_ROLES = ("system", "developer")
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)


def fitted(turns: Sequence[Turn], dialect: TemplateDialect, remark: Remark) -> list[Turn]:
    if dialect.needs_responses:
        turns = _with_results_inside(turns)
    turns = _with_written_instructions(turns, dialect, remark)
    return [Turn(_fitted(turn.message, index == 0, dialect), turn.learn) for index, turn in enumerate(turns)]


def _with_results_inside(turns: Sequence[Turn]) -> list[Turn]:
    """For a template that writes results only from a reply's `tool_responses`, between its calls and its text."""
    kept: list[Turn] = []
    for turn in turns:
        message = turn.message
        before = kept[-1].message if kept else {}
        if message["role"] == "tool" and "tool_calls" in before:
            response = {"name": message.get("name", ""), "response": _structured(message["content"])}
            responses = [*before.get("tool_responses", []), response]
            kept[-1] = kept[-1]._replace(message=before | {"tool_responses": responses})
        elif "tool_responses" in before and not before["content"] and _is_answer(turn, kept[-1]):
            kept[-1] = kept[-1]._replace(message=before | {"content": message["content"]})
        else:
            kept.append(turn)
    return kept


def _is_answer(turn: Turn, call: Turn) -> bool:
    text_alone = turn.message.keys().isdisjoint(("tool_calls", "reasoning_content"))
    return turn.message["role"] == "assistant" and text_alone and (turn.learn is False) == (call.learn is False)


def _structured(result: str) -> Any:
    with contextlib.suppress(BadRow):
        if result.startswith(("{", "[")):
            return unpacked(result, "a tool's result")
    return result


def _with_written_instructions(turns: Sequence[Turn], dialect: TemplateDialect, remark: Remark) -> list[Turn]:
    """A system or developer turn that the template would drop or reject joins the nearest turn that it writes."""
    kept: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        role = turn.message["role"]
        written = dialect.later_roles if kept else dialect.opening_roles
        if role in INSTRUCTING_ROLES and role not in written:
            if "system" in written:
                remark("developer turns written as system turns, since the chat template has no such role")
                kept.append(Turn(turn.message | {"role": "system"}, turn.learn))
            elif len(kept) == 1 and kept[0].message["role"] in INSTRUCTING_ROLES:
                remark(f"{role} turns joined to the turn before, since the chat template writes one such turn")
                kept[0] = _joined(kept[0], [kept[0], turn])
            else:
                waiting.append(turn)
            continue
        if waiting and role == "user":
            turn = _joined(turn, [*waiting, turn])
        elif waiting and kept and kept[-1].message["role"] == "user":
            kept[-1] = _joined(kept[-1], [kept[-1], *waiting])
        elif waiting:
            kept.append(_joined(Turn({"role": "user"}, waiting[0].learn), waiting))
        for moved in waiting:
            remark(f"{moved.message['role']} turns put into a user turn, since the chat template would not write them")
        kept.append(turn)
        waiting = []
    return kept + waiting


def _joined(host: Turn, turns: Sequence[Turn]) -> Turn:
    content = "\n\n".join(turn.message["content"] for turn in turns if turn.message["content"])
    return Turn(host.message | {"content": content}, host.learn)


def _fitted(message: Message, first: bool, dialect: TemplateDialect) -> Message:
    content = message["content"] or ""
    if first and dialect.writes_bos:
        content = content.removeprefix(dialect.bos)
    if message["role"] != "assistant":
        closers = [stop for stop in dialect.stops if dialect.after_question.startswith(stop)]
        return message | {"content": _without_end(content, closers)}

    ends = sorted({*dialect.all_stops, dialect.end_marker, dialect.eos}, key=len, reverse=True)
    reply: Message = message | {"content": _without_end(content, ends)}
    _place_reasoning(reply, dialect)
    if calls := reply.pop("tool_calls", None):
        reply["tool_calls"] = [dialect.call(call, _arguments(call)) for call in calls]
        if not reply["content"] and (dialect.needs_null or (dialect.takes_null and message["content"] is None)):
            reply["content"] = None
    return reply


def _without_end(content: str, tokens: Sequence[str]) -> str:
    """The template ends the turn, so an end token that the text spells out would be doubled."""
    for token in filter(None, tokens):
        if content.rstrip().endswith(token):
            return _without_end(re.sub(rf"(?:{re.escape(token)}\s*)+\Z", "", content), tokens)
    return content


def _place_reasoning(reply: Message, dialect: TemplateDialect) -> None:
    key, reasoning = dialect.reasoning_key, reply.get("reasoning_content")
    if key is None:
        return
    if not reasoning and not dialect.keeps_inline and (inline := _INLINE_REASONING.fullmatch(reply["content"])):
        reasoning, reply["content"] = inline[1].strip(), inline[2].lstrip()
    if reasoning and key == INLINE:
        reply["content"] = f"<think>\n{reply.pop('reasoning_content').strip()}\n</think>\n\n{reply['content']}"
    elif reasoning:
        reply.pop("reasoning_content", None)
        reply[key] = reasoning


def _arguments(call: Message) -> Any:
    """As an object, so that the way in which their JSON text was escaped and spaced decides no token."""
    arguments = unpacked(call["function"]["arguments"], "the arguments of a tool call")
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # encoded twice
        return unpacked(arguments, "the arguments of a tool call")
    return arguments
