"""The records of one entry, read from its origins in turn, with an account of every row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onward import signals
from onward.data.chat.template import ChatTemplate
from onward.data.counts import Tally, record
from onward.data.encoder import Encoder
from onward.data.origins import Origin
from onward.data.rows import BadRow, Reading, Row, SkipRow
from onward.data.shapes.recognise import USUAL_FIELDS, Layout, Named, recognise
from onward.data.shapes.records import Chat, Context, Kind, Record
from onward.data.sources import combined
from onward.data.tokenizer import no_tokenizer
from onward.errors import InputError
from onward.settings.schema import Settings


@dataclass(frozen=True)
class EntrySpec:
    """All that decides an entry's tokens."""

    origins: Sequence[Origin]
    named: Named
    settings: Settings
    encoder: Encoder | None
    vocab_size: int
    max_length: int
    max_rows: int | None
    system_prompt: str | None = None  # the setting's text


class Place(NamedTuple):
    origin: int
    position: str


class RecordReader:
    def __init__(self, spec: EntrySpec) -> None:
        self.spec = spec
        self.tally = Tally()
        self._place = Place(0, "")

    def first_kind(self) -> Kind | None:
        """Of the first row, which the others must share; None if there are no rows."""
        return next((layout.shape.kind for layout, _ in self._rows()), None)

    def records(self) -> Iterator[tuple[Place, Record]]:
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
        for layout, row in self._rows():
            if tally.rows == spec.max_rows:
                tally.cut_short = True
                return
            tally.rows += 1
            signals.leave_if_stopped()
            try:
                converted = layout.convert(row.fields, context)
                if template and template.varies and isinstance(converted, Chat):
                    tally.rendered = combined(tally.rendered, *(document.text for document in converted.documents))
                yield self._place, converted
            except SkipRow as reason:
                record(tally.skipped, str(reason), *self._place)
            except BadRow as problem:
                raise self.error(problem, self._place) from None

    def error(self, problem: BadRow, place: Place) -> InputError:
        return problem.at(self.spec.origins[place.origin].name, place.position)

    def _rows(self) -> Iterator[tuple[Layout, Row]]:
        named = tuple(name for names in self.spec.named.values() for name in names)
        reading = Reading(named, USUAL_FIELDS, self._remark_on_file)
        first: Layout | None = None
        for number, origin in enumerate(self.spec.origins):
            self._place, layout = Place(number, ""), None
            for row in origin.read(reading):
                self._place = Place(number, row.position)
                if layout is None:
                    layout = self._recognise(row, first)
                    first = first or layout
                yield layout, row
            if layout is None:
                self._remark_on_file("files without rows", "")

    def _remark_on_file(self, what: str, position: str) -> None:
        record(self.tally.remarks, what, self._place.origin, position)

    def _recognise(self, row: Row, first: Layout | None) -> Layout:
        try:
            layout = recognise(row.fields, self.spec.named, self.spec.settings.task)
            if first and first.shape.kind != layout.shape.kind:
                raise BadRow(
                    f"its rows are {layout.shape.name}, and those of the files before it {first.shape.name}",
                    "Give them as separate entries of data.",
                )
        except BadRow as problem:
            raise self.error(problem, self._place) from None
        if self.spec.encoder is None and not layout.shape.pretokenized:
            raise no_tokenizer(self.spec.settings, f"the text in {self.spec.origins[self._place.origin].name}")
        self.tally.pretokenized |= layout.shape.pretokenized
        if (description := layout.describe(row.fields)) not in self.tally.shapes:
            self.tally.shapes.append(description)
        return layout
