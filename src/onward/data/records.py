"""The records of one entry, read from its origins in turn, with an account of every row."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onward import signals
from onward.data.chat.template import ChatTemplate
from onward.data.counts import Tally, record
from onward.data.datasets import combined
from onward.data.encoder import Encoder
from onward.data.formats.catalogue import WITH_PROMPTS
from onward.data.formats.file_layouts import FieldAccount, FileLayouts
from onward.data.formats.layout import Fields, Named, RowLayout
from onward.data.formats.recognise import USUAL_FIELDS
from onward.data.formats.records import Chat, Context, DatasetFormat, FormatKind, Record
from onward.data.origins import Origin
from onward.data.rows import BadRow, Reading, SkipRow
from onward.data.tokenizer import no_tokenizer
from onward.errors import InputError
from onward.settings.schema import Settings


@dataclass(frozen=True)
class EntrySpec:
    """All that decides an entry's tokens."""

    origins: Sequence[Origin]
    formats: Sequence[DatasetFormat]  # that the task takes
    named: Named
    settings: Settings
    encoder: Encoder | None
    vocab_size: int
    max_length: int
    max_rows: int | None
    system_prompt: str | None = None  # the setting's text


class RowLocation(NamedTuple):
    origin: int
    position: str


class RecordReader:
    def __init__(self, spec: EntrySpec) -> None:
        self.spec = spec
        self.tally = Tally()
        self._place = RowLocation(0, "")
        self._first: RowLayout | None = None
        self._account = FieldAccount(self.tally.shapes)

    def first_kind(self) -> FormatKind | None:
        """Of the first row that is not empty, which the others must share; None if there are no rows."""
        kind = None
        for _, layout, _ in self._rows():
            kind = layout.shape.kind
            if not layout.blank:
                break
        return kind

    def records(self) -> Iterator[tuple[RowLocation, Record]]:
        spec, tally = self.spec, self.tally
        template = (
            ChatTemplate(spec.encoder.tokenizer) if spec.encoder and spec.encoder.tokenizer.chat_template else None
        )
        context = Context(
            spec.settings.train_on,
            template,
            lambda what: record(tally.remarks, what, *self._place),
            spec.system_prompt,
            spec.settings.chat_template_kwargs,
            spec.settings.prompt_separator,
        )
        if template:
            tally.advice = template.advice  # filled once the first chat is seen
        for file, layout, row in self._rows():
            if tally.rows == spec.max_rows:
                tally.cut_short = True
                return
            tally.rows += 1
            signals.leave_if_stopped()
            try:
                converted = file.convert(layout, row, context)
                if template and template.varies and isinstance(converted, Chat):
                    tally.rendered = combined(tally.rendered, *(document.text for document in converted.documents))
                yield self._place, converted
            except SkipRow as reason:
                record(tally.skipped, str(reason), *self._place)
            except BadRow as problem:
                raise self.error(problem, self._place) from None

    def error(self, problem: BadRow, place: RowLocation) -> InputError:
        return problem.at(self.spec.origins[place.origin].name, place.position)

    def _rows(self) -> Iterator[tuple[FileLayouts, RowLayout, Fields]]:
        spec = self.spec
        named = [name for names in spec.named.values() for name in names]
        if "," in (prompt := "".join(spec.named.get("prompt", ()))):
            named += prompt.split(",")
        reading = Reading(tuple(named), USUAL_FIELDS, self._remark_on_file)
        for number, origin in enumerate(spec.origins):
            self._place, last = RowLocation(number, ""), None
            again = partial(_look_through, origin, Reading(tuple(named), USUAL_FIELDS))
            file = FileLayouts(spec.named, spec.formats, again, self._account)
            for row in origin.read(reading):
                self._place = RowLocation(number, row.position)
                try:
                    layout = file.layout(row.fields)
                    if layout is not last:
                        self._check(layout)
                except BadRow as problem:
                    raise self.error(problem, self._place) from None
                last = layout
                yield file, layout, row.fields
            if last is None:
                self._remark_on_file("files without rows", "")

    def _remark_on_file(self, what: str, position: str) -> None:
        record(self.tally.remarks, what, self._place.origin, position)

    def _check(self, layout: RowLayout) -> None:
        if layout.blank:
            return
        shape, spec = layout.shape, self.spec
        self._first = self._first or layout
        if self._first.shape.kind != shape.kind:
            raise BadRow(
                f"the row is {shape.name}, and the rows before it are {self._first.shape.name}",
                "Give them as separate entries of data.",
            )
        if spec.system_prompt and shape not in WITH_PROMPTS:
            raise BadRow(
                f"system_prompt is set, and the row is {shape.name}, which has no place for a system turn",
                "Remove system_prompt, and give the chats a system turn or a system field of their own.",
            )
        if spec.encoder is None and not shape.pretokenized:
            raise no_tokenizer(spec.settings, f"the text in {spec.origins[self._place.origin].name}")
        self.tally.pretokenized |= shape.pretokenized


def _look_through(origin: Origin, reading: Reading) -> Iterator[Fields]:
    with contextlib.suppress(InputError):  # a broken row is reported when its turn comes
        for row in origin.read(reading):
            signals.leave_if_stopped()
            yield row.fields
