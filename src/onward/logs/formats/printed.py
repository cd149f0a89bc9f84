"""What trainers print: lines of names and numbers, such as `iter 5: loss 4.0, time 229ms` or a Python dictionary.

A log has few layouts once its digits are all made 0. Each is worked out once, and its lines are then only sliced.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from onward.logs.assemble import runs_from
from onward.logs.cells import DURATION
from onward.logs.columns import Rows
from onward.logs.names import EVALUATION_WORDS, LABEL_FIELDS, MEASURES, UNITS, field_of, is_measure
from onward.logs.record import RunLog
from onward.logs.source import Source

_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_VALUE = re.compile(
    r"(?<![\w@])(?<![\w]\.)(?:"
    r"(?P<date>0000-00-00[ T]00:00:00(?:[.,]0+)?)"
    rf"|(?P<duration>{DURATION})(?![0:])"
    r"|(?P<number>[-+]?(?:0{1,3}(?:,000)+(?!0)|0++)(?:\.0*+)?+(?:e[-+]?0+)?+)"
    r"|(?P<non_finite>[-+]?(?:nan|inf|infinity)\b)(?! iterations)"
    r")(?:(?P<gap> ?)(?P<unit>%|[a-z]+(?:/[a-z]+)*+)(?![\w=]| ?:))?",
    re.IGNORECASE,
)
# The words that may name the value after them, with a unit in brackets and whatever leads up to the value.
_NAME = re.compile(
    r"(?P<words>(?<![\w/@.-])[a-z_][\w/@.-]*+(?: [a-z_][\w/@.-]*+){0,6}) ?(?P<unit>\([\w/%]+\))?"
    r"[\s'\":=#]*+(?:(?:tensor|array|np\.float0+)\()?\[?\s*$",
    re.IGNORECASE,
)
_EVALUATION = re.compile(rf"(?<![\w/.-])({'|'.join(EVALUATION_WORDS)})(?![\w/.-])", re.IGNORECASE)
# nanoGPT's descendants write `250 train 3.28`.
_BARE_NAMES = {"train": "train loss", "val": "val loss"}
_BARE_RECORD = re.compile(rf"\s*0+ ({'|'.join(_BARE_NAMES)}) \S+\s*")
_NAME_REACH = 100
_LONGEST_LINE = 10_000  # a longer one is a dump of settings or of data
_FEWEST_BARE_LOSSES = 3  # fewer, with no step or epoch, may be prose


@dataclass(frozen=True)
class _Layout:
    names: tuple[str, ...]
    cells: Callable[[str], Sequence[Any]]


def read(source: Source) -> list[RunLog]:
    rows, line = Rows(source), 0
    layout_of = functools.lru_cache(maxsize=2**14)(_layout)
    for block in source.blocks():
        shapes = block.encode().translate(_ZEROS).decode()
        for text, shape in zip(block.split("\n"), shapes.split("\n"), strict=True):
            line += 1
            if len(shape) < _LONGEST_LINE and (layout := layout_of(shape)):
                rows.add(line, layout.names, layout.cells(text))
    return [run for run in runs_from(rows, "printed") if _is_a_log(run)]


def _is_a_log(run: RunLog) -> bool:
    measured = max((len(curve) for key, curve in run.curves.items() if is_measure(key)), default=0)
    if run.step_unit == "record":
        return measured >= _FEWEST_BARE_LOSSES
    return measured > 0 or run.status == "complete"


def _layout(shape: str) -> _Layout | None:
    if "0" not in shape and "nan" not in shape.lower():
        return None
    found: dict[str, slice] = {}
    doubtful: dict[str, slice] = {}
    gone_wrong: list[str] = []
    end, previous, role = 0, None, ""
    for value in _VALUE.finditer(shape):
        kind = next(kind for kind in ("date", "duration", "number", "non_finite") if value[kind])
        before, unit = shape[end : value.start()], value["unit"] or ""
        if value["gap"] and not _is_unit(unit):
            unit = ""  # it is the next name
        if kind == "date":
            name, others = "timestamp", ""
        elif not end and not before.strip() and _BARE_RECORD.fullmatch(shape):
            name, others = "step", ""
        elif previous == "step" and (word := before.strip()) in _BARE_NAMES:
            name, others = _BARE_NAMES[word], ""
        elif previous == "step" and before.strip() in ("/", "of"):
            name, others = "total steps", ""
        else:
            name, others = _name_in(before[-_NAME_REACH:], unit)
        previous, end = field_of(name), value.end() if unit else value.end(kind)
        role = [role, *_EVALUATION.findall(others)][-1]  # Megatron prints `validation loss ... on test set`
        if previous and previous not in LABEL_FIELDS:
            name = f"{role} {name}" if role and previous in MEASURES and field_of(f"{role} {name}") else name
            if not (others[-2:-1].isalpha() and others[-1] == " "):
                found.setdefault(name, slice(*value.span(kind)))
            # `aux loss: 1` ends in a known name too, and `the last loss 1` is prose.
            elif not is_measure(previous) or before.rstrip().endswith((":", "=")):
                doubtful.setdefault(name, slice(*value.span(kind)))
        elif kind == "non_finite" and before.rstrip(" '\"").endswith("':"):
            gone_wrong.append(name)
    taken = {field_of(name) for name in found}
    found |= {name: place for name, place in doubtful.items() if field_of(name) not in taken}
    if not found.keys() - {"timestamp"}:
        return None
    places = list(found.values())
    if len(places) > 1 and not gone_wrong:
        return _Layout(tuple(found), itemgetter(*places))
    return _Layout((*found, *gone_wrong), lambda text: [*(text[at] for at in places), *[math.nan] * len(gone_wrong)])


def _is_unit(word: str) -> bool:
    return "/" in word or word in ("s", "%") or (len(word) > 1 and word.lower() in UNITS)


@functools.lru_cache(maxsize=4096)
def _name_in(before: str, unit: str) -> tuple[str, str]:
    """The longest known name at the end of `before`, and the text that is left in front of it."""
    if not (match := _NAME.search(before)):
        # llm.c prints `| 2551.58 ms | 205476 tok/s`.
        bare = "step time (ms)" if unit == "ms" else unit if "/" in unit else ""
        return (bare if before.rstrip().endswith(("|", ",")) else ""), before
    words = match["words"].split(" ")
    units = [f" ({unit})"] * bool(unit) + [f" {match['unit']}"] * bool(match["unit"]) + [""]
    names = [(" ".join(words[first:]), suffix) for first in range(len(words)) for suffix in units]
    known = [(name, suffix) for name, suffix in names if field_of(name + suffix)]
    # Any words in front of `loss` pass for a loss of the user's own, so the usual names go first.
    usual = [(name, suffix) for name, suffix in known if field_of(name + suffix) != "other_loss"]
    name, suffix = (usual or known or [(words[-1], "")])[0]
    return name + suffix, before[: match.end("words") - len(name)]
