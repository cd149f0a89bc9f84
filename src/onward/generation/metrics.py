"""The built-in scores of a reply against its row's answer: 1 or 0, and None where the answer gives no ground."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def exact_match(reply: str, answer: str) -> float | None:
    return float(_final(reply) == _final(answer))


def contains(reply: str, answer: str) -> float | None:
    return float(_final(answer) in _final(reply)) if _final(answer) else None


def number(reply: str, answer: str) -> float | None:
    """The last number of each, as for GSM8K."""
    wanted = _last_number(answer)
    return None if wanted is None else float(_last_number(reply) == wanted)


def same_json(reply: str, answer: str) -> float | None:
    wanted = _canonical_json(answer)
    return None if wanted is None else float(_canonical_json(reply) == wanted)


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": exact_match,
    "contains": contains,
    "number": number,
    "json": same_json,
}


def _final(text: str) -> str:
    """Without the reasoning before it, and the white space around it."""
    return text.rpartition("</think>")[2].strip()


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(_final(text).replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub(r"[,$€£]", "", found[-1])) if found else None


def _canonical_json(text: str) -> str | None:
    """The same for any order of keys, any spacing and any way to write a number."""
    fenced = _FENCED.fullmatch(text := _final(text))
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=_whole_if_possible)
        return json.dumps(value, sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _whole_if_possible(digits: str) -> float:
    value = float(digits)
    return int(value) if value.is_integer() else value
