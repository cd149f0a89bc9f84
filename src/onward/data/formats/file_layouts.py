"""The layouts of one file's rows. Each row has its own, and what takes the whole file to tell is decided here."""

import itertools
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from onward.data.formats.layout import Fields, Named, RowLayout
from onward.data.formats.recognise import KNOWN_FIELDS, LISTED_FIELDS, UnknownFormat, no_field, recognise
from onward.data.formats.records import Context, DatasetFormat, Record
from onward.data.rows import BadRow, LongText, folded
from onward.data.values import has_content, is_empty

_MOST_LAYOUTS = 4096  # rows may have a field of their own each
_ROWS_FOR_A_HEADER = 10_000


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
            fields = self._formats.setdefault(layout.shape.name, {})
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
    def __init__(
        self,
        named: Named,
        formats: Sequence[DatasetFormat],
        rows: Callable[[], Iterator[Fields]],
        account: FieldAccount,
    ) -> None:
        """`rows` reads the file from its start."""
        self._named, self._formats, self._rows, self._account = named, formats, rows, account
        given = [name for names in named.values() for name in names]
        self._known = KNOWN_FIELDS.union(map(folded, given), map(folded, ",".join(given).split(",")))
        self._layouts: dict[tuple[str, ...], tuple[list[str], dict[tuple[bool, ...], RowLayout]]] = {}
        self._headers: list[tuple[str, ...]] = []
        self._first_required: list[str] = []
        self._standing_in: set[str] = set()
        self._passed_over: set[str] = set()
        self._prompts: set[str] = set()  # the prompt's fields that some row fills
        self._hamong_chatss: dict[frozenset[str], bool] = {}
        self._marks: set[str] = set()
        self._answers: dict[str, bool] = {}
        self._false_labels: set[str] = set()
        self._other_labels: dict[str, Any] = {}

    def layout(self, row: Fields) -> RowLayout:
        names = tuple(row)
        if names not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[names] = [name for name in names if folded(name) in self._known], {}
        telling, layouts = self._layouts[names]
        empty = tuple([is_empty(row[name]) for name in telling])
        if empty not in layouts:
            layouts[empty] = self._recognise(row)
            self._account.add(layouts[empty], row)
        return layouts[empty]

    def _recognise(self, row: Fields) -> RowLayout:
        try:
            layout = recognise(row, self._named, self._formats, self._passed_over)
        except UnknownFormat:
            if padded := self._with_fields_left_out(row):
                return padded
            raise
        if tuple(row) not in self._headers and len(self._headers) < LISTED_FIELDS:
            self._headers.append(tuple(row))
        self._first_required = self._first_required or layout.required
        usual = {name for role, names in layout.shape.required.items() if role not in self._named for name in names}
        filled = {name for name in row if folded(name) in usual and not is_empty(row[name])}
        self._standing_in |= filled.intersection(layout.required)
        self._passed_over |= filled - layout.used
        if both := self._standing_in & self._passed_over:
            raise BadRow(
                f"the field {min(both)} stands beside another here, and in its place in an earlier row",
                "Name the fields to learn from, with text_field, label_field, prompt_field or completion_field.",
            )
        return layout

    def _with_fields_left_out(self, row: Fields) -> RowLayout | None:
        """Some exports leave out a row's empty fields. Such a row is read as it would be in a table."""
        later = (tuple(other) for other in itertools.islice(self._rows(), _ROWS_FOR_A_HEADER))
        tried = set()
        for header in itertools.chain(self._headers, later) if row else ():
            if header not in tried and row.keys() < set(header):
                tried.add(header)
                try:
                    return recognise(dict.fromkeys(header) | dict(row), self._named, self._formats, self._passed_over)
                except UnknownFormat:
                    continue
        if missing := [name for name in self._first_required if name not in row]:
            raise no_field(missing[0], row)
        return None

    def convert(self, layout: RowLayout, row: Fields, context: Context) -> Record:
        if layout.prompt_fields and layout.prompt_fields[0] not in self._prompts and not layout.blank:
            self._check_prompts(layout, row)
        verdicts = self._verdicts(layout, row) if layout.marks else {}
        among_chats = bool(layout.chat_fields) and context.template is not None and self._any_has(layout.chat_fields)
        return layout.convert(row, context, verdicts, among_chats)

    def _any_has(self, fields: frozenset[str]) -> bool:
        """If only the rows with a system prompt, say, went through the template, the model would see two styles."""
        if fields not in self._hamong_chatss:
            self._hamong_chatss[fields] = self._any_row_fills(fields)
        return self._hamong_chatss[fields]

    def _any_row_fills(self, fields: Collection[str]) -> bool:
        names: tuple[str, ...] = ()
        watched: list[str] = []
        for row in self._rows():
            if tuple(row) != names:
                names = tuple(row)
                watched = [name for name in names if folded(name) in fields]
            if watched and any(has_content(row[name]) for name in watched):
                return True
        return False

    def _check_prompts(self, layout: RowLayout, row: Fields) -> None:
        names = layout.prompt_fields
        fields = {*map(folded, names), *(() if "prompt" in self._named else ("instruction", "input"))}
        if not any(has_content(row.get(name)) for name in names) and not self._any_row_fills(fields):
            raise BadRow(
                f"the field {names[0]} is empty in every row, so the replies would be learnt without their prompts",
                "Name the field that holds the prompts with prompt_field, or learn the replies alone with text_field.",
            )
        self._prompts.add(names[0])

    def _is_answer(self, name: str, layout: RowLayout, row: Fields) -> bool:
        """A label that equals the reply in every row, such as yes or no, is the answer and not a judgement of it."""
        if name not in self._answers:
            reply = (layout.fields.get("completion") or layout.required)[-1]
            rows = itertools.chain([row], self._rows())
            self._answers[name] = folded(name) == "label" and all(
                folded(one[name]) == folded(one.get(reply)) for one in rows if not is_empty(one.get(name))
            )
        return self._answers[name]

    def _verdicts(self, layout: RowLayout, row: Fields) -> dict[str, bool]:
        verdicts = {}
        for name in layout.marks:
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
