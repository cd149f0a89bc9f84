"""Preference rows: a prompt with a chosen and a rejected reply. `task: lm` learns the chosen one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onward.data.chat.messages import Turn, read_turns
from onward.data.encoder import shared_length
from onward.data.formats.exchanges import (
    Exchange,
    Side,
    after_prompt,
    as_turns,
    at_last_reply,
    read_instruction,
    read_prompt,
    read_side,
    written,
)
from onward.data.formats.records import Context, Record, Values
from onward.data.rows import BadRow, SkipRow, folded
from onward.data.values import as_list, as_number, json_in_cell

ONLY_CHOSEN = (
    "preference pairs, of which only the chosen reply is learnt and the rejected one is skipped; "
    "task: dpo learns from both"
)

_TRANSCRIPT_REPLY = "\n\nAssistant:"  # in Anthropic's HH-RLHF


class Pair(NamedTuple):
    prompt: Side
    chosen: Side
    rejected: Side
    implicit: bool = False
    rejected_exchange: Exchange | None = None  # where the rejected reply has a prompt of its own

    def exchange(self, reply: Side) -> Exchange:
        return Exchange(self.prompt, reply, self.implicit)


def learn_chosen(values: Values, context: Context) -> Record:
    pair, values = pair_in(values)
    record = written(pair.exchange(pair.chosen), values, context)
    context.remark(ONLY_CHOSEN)
    return record


def pair_in(values: Values) -> tuple[Pair, Values]:
    """With the values under which its sides are written."""
    values = _unnested(values)
    pair = read_pair(values)
    if values.get("prompt") is None and values.get("instruction") is not None:
        values = {**values, "as_chat": True}  # as Alpaca's rows are
    return pair, {**values, "judged": values.get("history") is not None}


def holds_its_prompt(chosen: Any) -> bool:
    """Whether a chosen reply is plainly a whole chat or transcript, which needs no prompt beside it."""
    return not isinstance(json_in_cell(chosen), str) or _TRANSCRIPT_REPLY in chosen


def _unnested(values: Values) -> Values:
    """OpenAI keeps the messages and the tools within `input`."""
    request = json_in_cell(values.get("input"))
    if isinstance(request, Mapping) and "messages" in request:
        return {**values, "input": None, "messages": request["messages"], "tools": request.get("tools")}
    return values


def read_pair(values: Values) -> Pair:
    chosen, rejected = (read_side(values[role], f"the {role} reply") for role in ("chosen", "rejected"))
    prompt = _explicit_prompt(values)
    if isinstance(chosen, list):
        rejected = as_turns(rejected, "assistant")
        if prompt and isinstance(prompt, list):
            chosen, rejected = after_prompt(chosen, prompt), after_prompt(rejected, prompt)
        if prompt and (not chosen or chosen[0].message["role"] in ("assistant", "tool")):
            return Pair(prompt, chosen, rejected)
        if prompt and isinstance(prompt, list) and prompt[-1].message["role"] == "system":
            return _split_chats([*prompt, *chosen], [*prompt, *rejected])
        return _split_chats(chosen, rejected)  # whole chats, of which a prompt beside them is only a copy
    if isinstance(rejected, list):
        return Pair(prompt, chosen, rejected)
    if not prompt:
        return _split_texts(chosen, rejected)
    if isinstance(prompt, str) and chosen.startswith(prompt) and rejected.startswith(prompt):
        return Pair(prompt, chosen[len(prompt) :], rejected[len(prompt) :], implicit=True)
    return Pair(prompt, chosen, rejected)


def _explicit_prompt(values: Values) -> Side:
    if turns := read_turns(as_list(values.get("messages"), "the messages")):
        # Some datasets keep the chat with one of its replies here, for supervised training.
        return at_last_reply(turns).prompt if turns[-1].message["role"] == "assistant" else turns
    if values.get("prompt") is not None:
        return read_prompt(values)
    if values.get("instruction") is not None:
        return read_instruction(values)
    return read_prompt({**values, "prompt": values.get("input"), "input": None})


def _split_chats(chosen: list[Turn], rejected: list[Turn]) -> Pair:
    replies = [number for number, turn in enumerate(chosen) if turn.message["role"] == "assistant"]
    if not replies:
        raise SkipRow("no assistant turn")
    # Chats that differ from their start, as in their system turns, share no prompt: the last reply is the one judged.
    cut = min(shared_length(chosen, rejected), replies[-1]) or len(at_last_reply(chosen).prompt)
    if not cut:
        raise _no_prompt()
    if chosen[:cut] != rejected[:cut] and len(rejected) > 1:
        return Pair(chosen[:cut], chosen[cut:], rejected, rejected_exchange=at_last_reply(rejected))
    return Pair(chosen[:cut], chosen[cut:], rejected[cut:])


def _split_texts(chosen: str, rejected: str) -> Pair:
    if not chosen.strip():
        raise SkipRow("an empty completion")
    cut = shared_length(chosen, rejected)
    if (reply := chosen.rfind(_TRANSCRIPT_REPLY, 0, cut)) >= 0:
        cut = reply + len(_TRANSCRIPT_REPLY)  # two replies often start with the same words
    elif not chosen[:cut].strip():
        raise _no_prompt()
    elif cut == len(chosen):
        raise SkipRow("a chosen text that adds nothing to the start that it shares with the rejected one")
    elif chosen[cut - 1] == " ":
        cut -= 1
    return Pair(chosen[:cut], chosen[cut:], rejected[cut:], implicit=True)


def _no_prompt() -> BadRow:
    return BadRow(
        "the preference pair has no prompt, and its chosen and rejected replies do not start with one",
        "Name the prompt's field with prompt_field.",
    )


def ranked_pair(items: list[Any], completions: Any) -> Pair | None:
    """Bedrock ranks the `candidates` of a chat's last turn, and Vertex AI scores the row's `completions`."""
    last = items[-1] if items else None
    if isinstance(last, Mapping) and last.get("candidates"):
        candidates = _objects(last["candidates"], "the candidates")
        ranks = [folded(one.get("preferenceLabel")) == "preferred" for one in candidates]
        replies = [{"role": "assistant", "content": one.get("content")} for one in candidates]
        items = items[:-1]
    elif completions is not None and (scored := as_list(completions, "the completions")):
        candidates = _objects(scored, "the completions")
        ranks = [as_number(one.get("score")) == 1 for one in candidates]
        replies = [one.get("completion", {}) for one in candidates]
    else:
        return None
    if sorted(ranks) != [False, True]:
        raise BadRow("the row should rank two replies, with one of them preferred or scored 1")
    chosen, rejected = (read_turns([replies[ranks.index(rank)]]) for rank in (True, False))
    return Pair(read_turns(items), chosen, rejected)


def _objects(value: Any, what: str) -> list[Any]:
    items = as_list(value, what)
    if not all(isinstance(item, Mapping) for item in items):
        raise BadRow(f"{what} should be ranked replies, each an object", "Put the reply to learn into the messages.")
    return items
