"""Rows that say which replies are good: a pair with its better side, or one reply with a label."""

import math
import reprlib
from typing import Any

from onward.data.chat.messages import read_turns
from onward.data.formats.catalogue import ALPACA, CHAT, PAIR
from onward.data.formats.exchanges import after_prompt, at_last_reply, read_side, written
from onward.data.formats.preferences import Pair, pair_in, ranked_pair
from onward.data.formats.records import Chat, Context, DatasetFormat, Judged, Marked, Record, Values
from onward.data.rows import BadRow, SkipRow
from onward.data.values import as_list, as_number, has_content, is_empty

MARGIN = "margin"
NO_REJECTED = "no rejected reply"
NO_LABEL = "no label"


def both_sides(row_format: DatasetFormat, values: Values, context: Context, margin: Any) -> Judged:
    pair, values = _pair(row_format, values)
    if not pair.rejected:
        raise SkipRow(NO_REJECTED)
    chosen = written(pair.exchange(pair.chosen), values, context)
    # A field of reasoning belongs to the chosen reply. The two sides must still take the same form.
    values = {**values, "reasoning": None, "as_chat": isinstance(chosen, Chat)}
    rejected = written(pair.rejected_exchange or pair.exchange(pair.rejected), values, context)
    context.remarks[:] = dict.fromkeys(context.remarks)  # they count rows
    if pair.rejected_exchange:
        context.remark("pairs whose two chats differ from the start, so that each keeps its own prompt")
    extras = {MARGIN: _margin(margin)} if context.feedback == "margins" else {}
    return Judged([_text(chosen), _text(rejected)], extras)


def with_label(record: Record, label: bool) -> Judged:
    return Judged([_text(record)], {"label": label})


def _pair(row_format: DatasetFormat, values: Values) -> tuple[Pair, Values]:
    """Beside a rejected reply, the reply of any other dataset format is the chosen one."""
    if row_format is PAIR:
        return pair_in(values)
    items = as_list(values["messages"], "the messages") if row_format is CHAT else []
    if not has_content(values.get("rejected")):
        if items and (ranked := ranked_pair(items, values.get("completions"))):
            return ranked, values
        raise SkipRow(NO_REJECTED)
    if row_format is not CHAT:
        return pair_in({**values, "chosen": values["output" if row_format is ALPACA else "completion"]})
    prompt, chosen, _ = at_last_reply(read_turns(items))
    rejected = read_side(values["rejected"], "the rejected reply")
    if isinstance(rejected, list) and isinstance(prompt, list):
        rejected = after_prompt(rejected, prompt)
    return Pair(prompt, chosen, rejected), values


def _text(record: Record) -> Marked | Chat:
    assert isinstance(record, Marked | Chat), "only a row that is asked gives anything else"
    return record


def _margin(value: Any) -> float:
    number = 0.0 if is_empty(value) else as_number(value)
    if number is None or not math.isfinite(number):
        raise BadRow(f"the margin should be a number, but is {reprlib.repr(value)}")
    return float(number)
