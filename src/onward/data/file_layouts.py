"""The layouts of one file's rows, and the account of which of their fields are used."""

import contextlib
import itertools
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from onward import signals
from onward.data.chat.messages import has_words
from onward.data.entry_spec import EntrySpec
from onward.data.formats.catalogue import PAIR
from onward.data.formats.feedback import MARGIN
from onward.data.formats.layout import Fields, RowLayout
from onward.data.formats.preferences import holds_its_prompt
from onward.data.formats.recognise import (
    KNOWN_FIELDS,
    LISTED_FIELDS,
    USUAL_FIELDS,
    UnknownFormat,
    no_field,
    recognise,
)
from onward.data.formats.records import Context, Record
from onward.data.origins import Origin
from onward.data.rows import BadRow, LongText, Reading, folded
from onward.data.values import is_empty
from onward.errors import InputError

_MOST_LAYOUTS = 4096  # every row may have a field of its own
_ROWS_FOR_A_HEADER = 10_000
_NO_REPLY = {"output": None}  # a name that both Alpaca and a prompt have for the reply


class FieldAccount:
    """Keeps a line for each format that occurs, with the fields that it used in any row and those it never did."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._formats: dict[str, dict[str, bool]] = {}
        self._only_blank = True

    def add(self, layout: RowLayout, row: Fields, marks: Collection[str] = ()) -> None:
        if self._only_blank:
            self._formats.clear()
        elif layout.blank:
            return
        self._only_blank = layout.blank
        if isinstance(row.get("text"), LongText):
            self._formats["text (a whole file is a row)"] = {}
        else:
            fields = self._formats.setdefault(layout.format.name, {})
            for name in row:
                used = name in layout.used or name in marks
                if used or len(fields) < _MOST_LAYOUTS:
                    fields[name] = used or fields.get(name, False)
        self._lines[:] = itertools.starmap(_described, self._formats.items())


def _described(name: str, fields: Mapping[str, bool]) -> str:
    if not fields:
        return name
    used = ", ".join(field for field in fields if fields[field])
    unused = [field for field in fields if not fields[field]]
    if len(unused) > LISTED_FIELDS:
        unused[LISTED_FIELDS:] = ["and more"]
    return f"{name} (from {used}; not used: {', '.join(unused)})" if unused else f"{name} (from {used})"


class FileLayouts:
    """The layouts of one file's rows. Each row has its own, and what depends on the whole file is decided here."""

    def __init__(self, spec: EntrySpec, origin: Origin, account: FieldAccount) -> None:
        self._named, self._formats, self._named_fields = spec.named, spec.formats, spec.named_fields
        self._origin, self._account, self._asks = origin, account, spec.asks
        self._known = KNOWN_FIELDS.union(map(folded, spec.named_fields))
        self._known_names: dict[tuple[str, ...], list[str]] = {}  # for each header, the fields that decide its layout
        self._layouts: dict[tuple[tuple[str, ...], tuple[bool, ...]], RowLayout] = {}
        self._headers: list[tuple[str, ...]] = []
        self._first_required: list[str] = []
        self._in_a_role: set[str] = set()  # fields that fill a required role in some row
        self._ignored: set[str] = set()  # fields that could fill one, in a row that has a likelier field
        self._prompts: set[str] = set()  # the prompt's fields that some row fills
        self._filled_anywhere: dict[frozenset[str], bool] = {}
        self._marks: set[str] = set()
        self._loss_takes_weights = spec.settings.loss_fn is not None
        self._takes_margins = spec.feedback == "margins"
        self._answers: dict[str, bool] = {}
        self._false_labels: set[str] = set()
        self._other_labels: dict[str, Any] = {}

    def layout(self, row: Fields) -> RowLayout:
        """Rows that have the same fields, and leave the same known ones empty, share a layout."""
        header = tuple(row)
        if header not in self._known_names:
            if len(self._known_names) == _MOST_LAYOUTS:
                self._known_names.clear()
                self._layouts.clear()
            self._known_names[header] = [name for name in header if folded(name) in self._known]
        key = header, tuple([is_empty(row[name]) for name in self._known_names[header]])
        if key not in self._layouts:
            self._layouts[key] = self._recognise(row)
            margins = [name for name in row if self._takes_margins and folded(name) == MARGIN]
            self._account.add(self._layouts[key], row, margins)
        return self._layouts[key]

    def _all_rows(self) -> Iterator[Fields]:
        """Read the file again from its start."""
        with contextlib.suppress(InputError):  # a broken row is reported when the first reading reaches it
            for row in self._origin.read(Reading(self._named_fields, USUAL_FIELDS)):
                signals.leave_if_stopped()
                yield row.fields

    def _recognise(self, row: Fields) -> RowLayout:
        try:
            layout = recognise(row, self._named, self._formats, self._ignored)
        except UnknownFormat:
            if self._asks and _NO_REPLY.keys().isdisjoint(row):
                with contextlib.suppress(UnknownFormat):
                    return recognise({**row, **_NO_REPLY}, self._named, self._formats, self._ignored)
            if padded := self._with_fields_left_out(row):
                return padded
            raise
        if tuple(row) not in self._headers and len(self._headers) < LISTED_FIELDS:
            self._headers.append(tuple(row))
        self._first_required = self._first_required or layout.required
        usual = {name for role, names in layout.format.required.items() if role not in self._named for name in names}
        filled = {name for name in row if folded(name) in usual and not is_empty(row[name])}
        self._in_a_role |= filled.intersection(layout.required)
        self._ignored |= filled - layout.used
        if both := self._in_a_role & self._ignored:
            raise BadRow(
                f"the field {min(both)} is the one to learn in some rows, and is unused beside another field in others",
                "Name the fields to learn from, with text_field, label_field, prompt_field or completion_field.",
            )
        return layout

    def _with_fields_left_out(self, row: Fields) -> RowLayout | None:
        """Some exports leave out a row's empty fields. Such a row is read as it would be in a table."""
        later = (tuple(other) for other in itertools.islice(self._all_rows(), _ROWS_FOR_A_HEADER))
        tried = set()
        for header in itertools.chain(self._headers, later) if row else ():
            if header not in tried and row.keys() < set(header):
                tried.add(header)
                try:
                    return recognise(dict.fromkeys(header) | dict(row), self._named, self._formats, self._ignored)
                except UnknownFormat:
                    continue
        if missing := [name for name in self._first_required if name not in row]:
            raise no_field(missing[0], row)
        return None

    def convert(self, layout: RowLayout, row: Fields, context: Context) -> Record:
        if layout.prompt_fields and layout.prompt_fields[0] not in self._prompts and not layout.blank:
            self._check_prompts(layout, row)
        verdicts = self._verdicts(layout, row) if layout.marks and not context.asks else {}
        among_chats = bool(layout.chat_fields) and context.template is not None and self._any_has(layout.chat_fields)
        return layout.convert(row, context, verdicts, among_chats)

    def _any_has(self, fields: frozenset[str]) -> bool:
        """If only the rows with a system prompt, say, went through the template, the model would see two styles."""
        if fields not in self._filled_anywhere:
            self._filled_anywhere[fields] = self._any_row_fills(fields)
        return self._filled_anywhere[fields]

    def _any_row_fills(self, fields: Collection[str]) -> bool:
        names: tuple[str, ...] = ()
        watched: list[str] = []
        for row in self._all_rows():
            if tuple(row) != names:
                names = tuple(row)
                watched = [name for name in names if folded(name) in fields]
            if watched and any(has_words(row[name]) for name in watched):
                return True
        return False

    def _check_prompts(self, layout: RowLayout, row: Fields) -> None:
        if layout.format is PAIR and holds_its_prompt(row.get(layout.fields["chosen"][0])):
            return
        names = layout.prompt_fields
        fields = set(map(folded, names))
        if "prompt" not in self._named:
            fields |= {"instruction", "input"}
        if not any(has_words(row.get(name)) for name in names) and not self._any_row_fills(fields):
            remedy = (
                "Name the field that holds the prompts with prompt_field, or learn the replies alone with text_field."
            )
            if layout.format is PAIR:
                remedy = (
                    "Name the prompts' field with prompt_field, or remove it if both replies start with the prompt."
                )
            raise BadRow(
                f"the field {names[0]} is empty in every row, so the replies would be learnt without their prompts",
                remedy,
            )
        self._prompts.add(names[0])

    def _is_answer(self, name: str, layout: RowLayout, row: Fields) -> bool:
        """A label that equals the reply in every row, such as yes or no, is the answer and not a judgement of it."""
        if name not in self._answers:
            reply = (layout.fields.get("completion") or layout.required)[-1]
            rows = itertools.chain([row], self._all_rows())
            self._answers[name] = folded(name) == "label" and all(
                folded(one[name]) == folded(one.get(reply)) for one in rows if not is_empty(one.get(name))
            )
        return self._answers[name]

    def _verdicts(self, layout: RowLayout, row: Fields) -> dict[str, bool]:
        verdicts = {}
        for name in layout.marks:
            if self._loss_takes_weights and name in layout.weights:
                continue
            verdict = None if self._is_answer(name, layout, row) else layout.verdict(name, row)
            if verdict is None:
                self._other_labels.setdefault(name, row[name])
            else:
                verdicts[name] = verdict
            if verdict is False:
                self._false_labels.add(name)
            if name in self._false_labels and name in self._other_labels:
                raise BadRow(
                    f"the field {name} marks some rows as not to be learnt, "
                    f"and in others it is {reprlib.repr(self._other_labels[name])}",
                    "Give only true and false there, or rename the field if it does not say what to learn.",
                )
        if not self._marks.issuperset(verdicts):
            self._marks.update(verdicts)
            self._account.add(layout, row, verdicts)
        return verdicts
