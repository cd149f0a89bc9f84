"""Which dataset format a row has, told from its fields and from the settings."""

import itertools
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from onward.data.formats.catalogue import FORMATS, PAIR, PROMPT
from onward.data.formats.layout import WATCHED_FIELDS, Named, RowLayout
from onward.data.formats.records import DatasetFormat, takes_classes
from onward.data.rows import BadRow, LongText, folded
from onward.data.values import is_empty
from onward.errors import InputError
from onward.settings.schema import Settings
from onward.settings.values import DataEntry

USUAL_FIELDS = frozenset(name for one in FORMATS for names in one.required.values() for name in names)
KNOWN_FIELDS = USUAL_FIELDS.union(
    WATCHED_FIELDS, *(names for row_format in FORMATS for names in row_format.optional.values())
)
LISTED_FIELDS = 30
_CONTENT_ROLES = ("text", "prompt", "completion", "messages")


class UnknownFormat(BadRow):
    """The row lacks a field that every format would need."""


class _Candidate(NamedTuple):
    """A format, with the fields that could fill its required roles."""

    format: DatasetFormat
    fields: Named

    @property
    def names(self) -> list[str]:
        return [name for names in self.fields.values() for name in names]


def named_fields(entry: DataEntry, settings: Settings, formats: Sequence[DatasetFormat]) -> Named:
    """An entry's keys win over the top-level ones, and set aside those that belong to another dataset format."""
    own, common = _field_keys(entry), _field_keys(settings)
    chosen = common | own
    if not _formats_for(chosen, formats) and own.keys() & set(_CONTENT_ROLES):
        chosen = {role: name for role, name in common.items() if _formats_for({role: name, **own}, formats)} | own
    if not _formats_for(chosen, formats):
        keys = " and ".join(f"{role}_field" for role in chosen)
        raise InputError(f"{entry.path}: no row for task: {settings.task} has {keys}.", _advice(formats))
    return {role: tuple(name.split(",")) if role == "text" else (name,) for role, name in chosen.items()}


def _field_keys(keys: DataEntry | Settings) -> dict[str, str]:
    names = {role: getattr(keys, f"{role}_field") for role in (*_CONTENT_ROLES, "label")}
    return {role: name for role, name in names.items() if name}


def recognise(
    row: Mapping[str, Any], named: Named, formats: Sequence[DatasetFormat], ignored: Collection[str] = ()
) -> RowLayout:
    """`ignored` are fields that other rows have beside a likelier one, so they cannot take its place here."""
    if isinstance(row.get("text"), LongText):
        if takes_classes(formats):
            raise BadRow(
                "a plain text file has no labels", "Give rows with a text and a label, as .csv, .tsv or .jsonl."
            )
        named = {}  # it has no fields to choose among, so the keys are meant for other entries
    given = {role: _spellings(role, names, row) for role, names in named.items()}
    filled = {name for name, value in row.items() if not is_empty(value)}
    free = [name for name in row if name not in ignored and not any(name in names for names in given.values())]
    candidates = [
        one for row_format in _formats_for(named, formats) for one in _candidates(row_format, free, filled, given)
    ]
    if not candidates:
        raise UnknownFormat(f"{_missing(row, formats)}. {_listing(row)}", _advice(formats) + _nesting_advice(row))

    # A table of joined datasets has the columns of several formats, and each row fills those of one.
    candidates = [one for one in candidates if not filled.isdisjoint(one.names)] or candidates[:1]
    candidates = [one for one in candidates if not any(_beats(other, one) for other in candidates)]
    candidates = [one for one in candidates if filled.issuperset(one.names)] or candidates
    if len(candidates) > 1 and (takes_classes(formats) or filled.issuperset(candidates[0].names)):
        listed = " or ".join(f"{one.format.name} ({', '.join(one.names)})" for one in candidates)
        raise BadRow(f"the fields are ambiguous: they could be {listed}. {_listing(row)}", _advice(formats))
    best = max(candidates, key=lambda one: len(filled.intersection(one.names)))
    return RowLayout(best.format, best.fields, row, filled, named)


def _formats_for(named: Mapping[str, object], formats: Sequence[DatasetFormat]) -> list[DatasetFormat]:
    names_prompt = named.keys() == {"prompt"} or named.keys() == {"messages"}
    return [
        row_format
        for row_format in formats
        if named.keys() <= row_format.required.keys() or (row_format is PAIR and names_prompt)
    ]


def _candidates(row_format: DatasetFormat, free: list[str], filled: set[str], given: Named) -> list[_Candidate]:
    """Every way to fill the format's roles; only one, where each role has the first of its usual names."""
    open_roles = {role: usual for role, usual in row_format.required.items() if role not in given}
    names_by_role = []
    for usual in open_roles.values():
        names = [name for name in free if folded(name) in usual]
        if row_format.kind != "classes":  # a row without its label must not take a class from another column
            names = [name for name in names if name in filled] or names
        if row_format is PROMPT and not {"question", "query"}.isdisjoint(map(folded, names)):
            names = [name for name in names if folded(name) != "input"]  # which then belongs to the question
        names_by_role.append(names)
    choices = list(itertools.product(*names_by_role))
    plainest = [choice for choice in choices if [*map(folded, choice)] == [usual[0] for usual in open_roles.values()]]
    return [
        _Candidate(row_format, {**given, **{role: (name,) for role, name in zip(open_roles, choice, strict=True)}})
        for choice in plainest or choices
    ]


def _beats(candidate: _Candidate, other: _Candidate) -> bool:
    """Whether a candidate explains the other's fields, as Alpaca does for a prompt `input` and an `output`."""
    if other.format.name in candidate.format.outranks or (
        candidate.format.pretokenized and not other.format.pretokenized
    ):
        return True
    # A `prompt` beside Alpaca's fields may be made from them, with the answer in it.
    if candidate.format is other.format or candidate.format is PROMPT:
        return False
    optional = (name for names in candidate.format.optional.values() for name in names)
    return {*map(folded, other.names)} <= {*map(folded, candidate.names), *optional}


def _spellings(role: str, names: tuple[str, ...], row: Mapping[str, Any]) -> tuple[str, ...]:
    if role == "prompt" and folded(names[0]) not in map(folded, row):
        names = tuple(names[0].split(","))
    return tuple(_spelling(name, row) for name in names)


def _missing(row: Mapping[str, Any], formats: Sequence[DatasetFormat]) -> str:
    names = set(map(folded, row))
    if not takes_classes(formats) and {"completions", "labels"} <= names:
        return "the row has a label for each step of a reply, which is for reward models and not for task: lm"
    if not takes_classes(formats) and not names.isdisjoint(("instruction", *PROMPT.required["prompt"])):
        return "the row has a prompt, and no reply to learn in a field with a known name"
    return "the fields are of no known format"


def _spelling(name: str, row: Mapping[str, Any]) -> str:
    matches = [name] if name in row else [field for field in row if folded(field) == folded(name)]
    if not matches:
        raise no_field(name, row)
    return matches[0]


def no_field(name: str, row: Mapping[str, Any]) -> UnknownFormat:
    return UnknownFormat(
        f"the row has no field {name!r}. {_listing(row)}",
        "Mend the row or the field's name. In a config, each entry of data may have field keys of its own.",
    )


def _listing(row: Mapping[str, Any]) -> str:
    names = list(row)[:LISTED_FIELDS]
    if names and all(name.isdigit() for name in names):
        columns = ", ".join(f"{name} ({reprlib.repr(row[name])})" for name in names)
        return f"No header with known names was found, so the columns are: {columns}"
    return f"The fields are: {', '.join(name[:60] for name in names) or 'none'}"


def _nesting_advice(row: Mapping[str, Any]) -> str:
    if _is_turn(row):
        return ' If this is a turn of a chat, give each chat one row, as in {"messages": [...]}.'
    for name, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping) and not _is_turn(value[0]):
            return f" If the rows are those in {name[:60]!r}, save that list alone."
    return ""


def _is_turn(item: Mapping[str, Any]) -> bool:
    return {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()


def _advice(formats: Sequence[DatasetFormat]) -> str:
    if takes_classes(formats):
        return "Name the fields with text_field and label_field."
    return "Name the fields with text_field, or prompt_field and completion_field, or messages_field."
