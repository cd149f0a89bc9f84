"""Finds the numbers in a printed line, each with the name that stands before it. The line's digits are all 0."""

import functools
import re
from dataclasses import dataclass, replace

from onward.report.parse.cells import DURATION, SPELLED_DURATION
from onward.report.parse.names import EVALUATION_WORDS, MEASURES, UNITS, field_of

_VALUE = re.compile(
    r"(?:(?<![\w@])(?<![\w]\.)|(?<=\bstep)|(?<=\biter))(?:"
    r"(?P<date>(?:00)?00-00-00[ T]00:00:00(?:[.,]0+)?)"
    rf"|(?P<duration>{DURATION}(?![0:])|{SPELLED_DURATION})"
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
_ROLES = "|".join(EVALUATION_WORDS)
_EVALUATION = re.compile(rf"(?<![\w/.-])({_ROLES})(?![\w/.-])", re.IGNORECASE)
_EVALUATION_HEADING = re.compile(rf"\b({_ROLES})[):\s\[]*$", re.IGNORECASE)  # `Test: [10/50]`, `Iter(val) [10/50]`
_SPEEDS = ("tokens_per_second", "tokens_per_second_per_device")
_LOG_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING)\b:?")
_LABEL_END = re.compile(r"[:=][\s'\"\[]*(\w+(\.\w+)?\()?$")
_MFU = re.compile(r" (\w+ )?MFU")  # llm.c names it afterwards
# nanoGPT's descendants write `250 train 3.28`.
_BARE_NAMES = {"train": "train loss", "val": "val loss"}
_BARE_RECORD = re.compile(rf"\s*0+ ({'|'.join(_BARE_NAMES)}) \S+\s*")
_BARE_UNITS = {"ms": "step time (ms)", "s/it": ""}  # a progress bar gives s/it only while it is slow
_NAME_REACH = 100


@dataclass(frozen=True)
class Figure:
    name: str  # the longest known name that stands before the value, or nothing
    own_name: str  # all the words that stand before it
    after_a_word: bool  # the known name is only the end of those words
    kind: str  # date, duration, whole, number or non_finite
    cell: slice
    unit: str
    lead: str  # the text since the value before
    total: slice | None = None  # as in `10/200`

    @property
    def end(self) -> int:
        return int((self.total or self.cell).stop)

    @property
    def is_labelled(self) -> bool:
        return bool(_LABEL_END.search(self.lead[-_NAME_REACH:]))

    def digits_in_name(self, shape: str) -> list[int]:
        if "0" not in self.name:
            return []
        end = self.cell.start - len(self.lead) + len(self.lead.partition("np.float")[0])
        return [place for place in range(end) if shape[place] == "0"][-self.name.count("0") :]


def figures_in(shape: str) -> list[Figure]:
    figures: list[Figure] = []
    end, role = 0, ""
    for value in _VALUE.finditer(shape):
        kind = next(kind for kind in ("date", "duration", "number", "non_finite") if value[kind])
        cell, lead, unit = slice(*value.span(kind)), shape[end : value.start()], value["unit"] or ""
        if value["gap"] and not _is_unit(unit):
            unit = ""  # it is the next name
        end = value.end() if unit else cell.stop
        previous = field_of(figures[-1].name) if figures else None
        if figures and lead.strip() in ("/", "of"):
            figures[-1] = replace(figures[-1], total=cell)
            continue
        own_name = others = ""
        if kind == "date":
            name = "timestamp"
        elif not figures and not lead.strip() and _BARE_RECORD.fullmatch(shape):
            name = "step"
        elif previous == "step" and lead.strip() in _BARE_NAMES:
            name = _BARE_NAMES[lead.strip()]
        else:
            name, own_name, others = _names_in(_LOG_LEVEL.sub(";", lead[-_NAME_REACH:]), unit)
        if not own_name and unit == "%" and _MFU.match(shape, end):
            own_name = "MFU"
        # Megatron prints `validation loss ... on test set`.
        role = [role, *_EVALUATION.findall(others)][-1]
        starts_a_bar = unit == "%" and shape.startswith("|", end)
        if (heading := _EVALUATION_HEADING.search(lead)) and (starts_a_bar or lead.rstrip().endswith("[")):
            role = heading[1]
            if field_of(name) != "epoch":
                name = own_name = ""  # it counts the batches of an evaluation
        elif starts_a_bar:
            name = own_name = ""
        elif role and field_of(name) in MEASURES and field_of(f"{role} {name}"):
            name = f"{role} {name}"
        elif role and field_of(name) in _SPEEDS and all(field_of(figure.name) != "loss" for figure in figures):
            name, own_name = "", f"{role} {name}"  # torchtitan prints the speed of its evaluation in the same words
        kind = "whole" if value[kind].isdigit() else kind
        after_a_word = others[-2:-1].isalpha() and others[-1] == " "
        figures.append(Figure(name, own_name, after_a_word, kind, cell, unit, lead))
    return figures


def _is_unit(word: str) -> bool:
    return "/" in word or word in ("s", "%") or (len(word) > 1 and word.lower() in UNITS)


@functools.lru_cache(maxsize=4096)
def _names_in(lead: str, unit: str) -> tuple[str, str, str]:
    """The longest known name at the end of `lead`, the whole name there, and the text in front of the known one."""
    if not (match := _NAME.search(lead)):
        # llm.c prints `| 2551.58 ms | 205476 tok/s`.
        bare = _BARE_UNITS.get(unit, unit if "/" in unit else "")
        return (bare if lead.rstrip().endswith(("|", ",", "(")) else ""), "", lead
    words = match["words"].split(" ")
    suffixes = [f" ({unit})"] * bool(unit) + [f" {match['unit']}"] * bool(match["unit"])
    own_name = match["words"] + "".join(suffixes[:1])
    if unit != "%":
        suffixes.append("")
    elif not field_of(match["words"]):
        own_name = match["words"]  # but `mem: 41%` keeps its sign, so that it is not read as bytes
    names = [(" ".join(words[first:]), suffix) for first in range(len(words)) for suffix in suffixes]
    known = [(name, suffix) for name, suffix in names if field_of(name + suffix)]
    if not known:
        return "", own_name, lead[: match.end("words") - len(words[-1])]
    # Any words in front of `loss` would count as a loss of the user's own, so the usual names go first.
    usual = [(name, suffix) for name, suffix in known if field_of(name + suffix) != "other_loss"]
    name, suffix = (usual or known)[0]
    return name + suffix, own_name, lead[: match.end("words") - len(name)]
