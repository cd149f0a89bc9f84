"""Which shape a file's rows have, told from the first row's fields and from the settings."""

import itertools
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onward.data.rows import BadRow, LongText, SkipRow, folded
from onward.data.shapes.catalogue import SHAPES
from onward.data.shapes.records import Context, Record, Shape
from onward.errors import InputError
from onward.settings.schema import Settings
from onward.settings.values import DataEntry

Named = Mapping[str, tuple[str, ...]]  # the fields that the settings give for each role

USUAL_FIELDS = frozenset(name for shape in SHAPES for names in shape.required.values() for name in names)
_CONTENT_ROLES = ("text", "prompt", "completion", "messages")
_MEDIA_FIELDS = frozenset(("image", "images", "video", "videos", "audio", "audios"))
_LISTED_FIELDS = 30


@dataclass(frozen=True)
class Layout:
    """A shape, with the fields that fill its required roles."""

    shape: Shape
    fields: Named

    @property
    def used(self) -> set[str]:
        optional = (name for names in self.shape.optional.values() for name in names)
        return {*(folded(name) for names in self.fields.values() for name in names), *optional}

    def describe(self, row: Mapping[str, Any]) -> str:
        if isinstance(row.get("text"), LongText):
            return "text (a whole file is a row)"
        used = [name for name in row if folded(name) in self.used]
        unused = [name for name in row if folded(name) not in self.used][:_LISTED_FIELDS]
        return f"{self.shape.name} (from {', '.join(used)}{'; not used: ' if unused else ''}{', '.join(unused)})"

    def convert(self, row: Mapping[str, Any], context: Context) -> Record:
        values: dict[str, Any] = {}
        for role, names in self.fields.items():
            found = [row[name] if name in row else row[_spelling(name, row)] for name in names]
            values[role] = found if role == "text" else found[0]
        if self.shape.optional:
            loose = {folded(name): value for name, value in row.items()}
            for role, names in self.shape.optional.items():
                values[role] = next((loose[name] for name in names if name in loose), None)
            if any(loose[name] for name in _MEDIA_FIELDS & loose.keys()):
                raise SkipRow("images, audio or video, which onward does not train on")
        return self.shape.convert(values, context)


def named_fields(entry: DataEntry, settings: Settings) -> Named:
    """An entry's keys win over the top-level ones, and set aside those that belong to another shape."""
    own, common = (
        {role: name for role in (*_CONTENT_ROLES, "label") if (name := getattr(keys, f"{role}_field"))}
        for keys in (entry, settings)
    )
    chosen = common | own
    if not _shapes_for(chosen, settings.task) and own.keys() & set(_CONTENT_ROLES):
        chosen = {role: name for role, name in common.items() if _shapes_for({role: name, **own}, settings.task)} | own
    if not _shapes_for(chosen, settings.task):
        keys = " and ".join(f"{role}_field" for role in chosen)
        raise InputError(f"{entry.path}: no row for task: {settings.task} has {keys}.", _advice(settings.task))
    return {role: tuple(name.split(",")) if role == "text" else (name,) for role, name in chosen.items()}


def recognise(row: Mapping[str, Any], named: Named, task: str) -> Layout:
    if isinstance(row.get("text"), LongText):
        if task == "classify":
            raise BadRow(
                "a plain text file has no labels", "Give rows with a text and a label, as .csv, .tsv or .jsonl."
            )
        named = {}  # it has no fields to choose among, so the keys are meant for other entries
    given = {role: tuple(_spelling(name, row) for name in names) for role, names in named.items()}
    layouts = [layout for shape in _shapes_for(named, task) for layout in _layouts(shape, row, given)]
    layouts = [layout for layout in layouts if not any(_beats(other, layout) for other in layouts)]
    if len(layouts) == 1:
        return layouts[0]
    readings = " or ".join(f"{one.shape.name} ({', '.join(sum(one.fields.values(), ()))})" for one in layouts)
    cause = f"the fields are ambiguous: they could be {readings}" if layouts else "the fields are of no known shape"
    raise BadRow(f"{cause}. {_listing(row)}", _advice(task) + ("" if layouts else _nesting_advice(row)))


def _shapes_for(named: Mapping[str, object], task: str) -> list[Shape]:
    for_task = (shape for shape in SHAPES if (shape.kind == "classes") == (task == "classify"))
    return [shape for shape in for_task if named.keys() <= shape.required.keys()]


def _layouts(shape: Shape, row: Mapping[str, Any], given: Named) -> list[Layout]:
    """Every way to fill the shape's roles; only one, where each role has the first of its usual names."""
    taken = {name for names in given.values() for name in names}
    open_roles = {role: usual for role, usual in shape.required.items() if role not in given}
    candidates = [
        [name for name in row if folded(name) in usual and name not in taken] for usual in open_roles.values()
    ]
    choices = list(itertools.product(*candidates))
    plainest = [choice for choice in choices if [*map(folded, choice)] == [usual[0] for usual in open_roles.values()]]
    return [
        Layout(shape, {**given, **{role: (name,) for role, name in zip(open_roles, choice, strict=True)}})
        for choice in plainest or choices
    ]


def _beats(layout: Layout, other: Layout) -> bool:
    """As Alpaca beats the prompt and completion that its `input` and `output` could also be."""
    needed = {folded(name) for names in other.fields.values() for name in names}
    return other.shape.name in layout.shape.outranks or (layout.shape is not other.shape and needed <= layout.used)


def _spelling(name: str, row: Mapping[str, Any]) -> str:
    matches = [name] if name in row else [field for field in row if folded(field) == folded(name)]
    if not matches:
        raise BadRow(
            f"the row has no field {name!r}. {_listing(row)}",
            "Mend the row or the field's name. In a config, each entry of data may have field keys of its own.",
        )
    return matches[0]


def _listing(row: Mapping[str, Any]) -> str:
    names = list(row)[:_LISTED_FIELDS]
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


def _advice(task: str) -> str:
    if task == "classify":
        return "Name the fields with text_field and label_field."
    return "Name the fields with text_field, or prompt_field and completion_field, or messages_field."
