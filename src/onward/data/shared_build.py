"""Builds a large entry in parts, so that processes share the work and a kill loses little of it.

The entry's files are divided into groups, and a group's rows into parts. Each part is a small entry of the cache. A
process takes the groups that no other has, then helps with the parts of large files, and one joins all parts in order.
The tokens are those that one process would write, whoever made which part. Locks only save repeated work.
"""

import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onward.data.cache import CachedTokens, Writer, find_entry, new_entry, open_cache_entry, times_published
from onward.data.cache_root import PARTS, cache_folder, from_own_start, locked, own_folder, writing_cache
from onward.data.chat.template import ChatTemplate
from onward.data.counts import Tally, add_tally
from onward.data.entry_spec import EntrySpec
from onward.data.formats.layout import RowLayout
from onward.data.formats.records import FormatKind
from onward.data.memos import recall, write_checked
from onward.data.origins import Origin
from onward.data.records import RecordReader
from onward.data.shards import index_shards
from onward.data.tokenize import RowTokenizer
from onward.errors import OnwardError, TemporaryError
from onward.stages import Stage

GROUP_BYTES = 2**24  # of the files
PART_BATCHES = 16  # of about a million characters each
_SUMMARY = "summary"


class _Summary(BaseModel):
    """What a process knows once it has read all rows of a group."""

    parts: int
    tally: Tally


@dataclass(frozen=True)
class _Group:
    key: str  # of its content, so that its parts still serve after another file of the entry is mended
    spec: EntrySpec
    first_origin: int  # its number within the entry

    @property
    def folder(self) -> Path:
        return cache_folder() / PARTS / self.key

    def lock(self, name: object = "group") -> Path:
        return own_folder(PARTS, self.key) / f"{name}.lock"

    def summary(self) -> _Summary | None:
        content = recall(self.folder / _SUMMARY)
        return None if content is None else _Summary.model_validate_json(content)


def is_worth_sharing(spec: EntrySpec, kind: FormatKind) -> bool:
    """Classes are numbered in the order in which they occur, which no part can know."""
    return kind != "classes" and _size(spec.origins) > 2 * GROUP_BYTES


def _size(origins: Iterable[Origin]) -> int:
    return sum(origin.size for origin in origins)


def _divided(spec: EntrySpec, kind: FormatKind) -> Iterator[tuple[int, Sequence[Origin]]]:
    """`max_samples` counts rows across files, and the checksum of a varying template's text runs through them."""
    tokenizer = spec.encoder.tokenizer if spec.encoder else None
    varies = kind != "text" and tokenizer is not None and tokenizer.chat_template and ChatTemplate(tokenizer).varies
    is_divisible = spec.has_shards or (spec.max_rows is None and not varies)
    first = size = 0
    for stop, origin in enumerate(spec.origins, 1):
        size += origin.size
        if stop == len(spec.origins) or (size >= GROUP_BYTES and is_divisible):
            yield first, spec.origins[first:stop]
            first, size = stop, 0


class SharedBuild:
    def __init__(
        self,
        spec: EntrySpec,
        kind: FormatKind,
        first_layout: RowLayout | None,
        key_of: Callable[[EntrySpec], str],
        shown: Stage,
    ) -> None:
        """`first_layout` is that of the entry's first row, whose kind all others must share."""
        self._kind, self._first_layout, self._key, self._shown = kind, first_layout, key_of(spec), shown
        self._vocab_size, self._has_columns = spec.vocab_size, spec.keeps_extras and kind != "text"
        specs = [(first, replace(spec, origins=origins)) for first, origins in _divided(spec, kind)]
        self._groups = [_Group(key_of(own), own, first) for first, own in specs]
        self._damaged_entries = times_published(cache_folder(), self._key)
        self._tokens = 0

    def run(self) -> CachedTokens:
        try:
            with writing_cache():
                self._take_part()
            with open_cache_entry(self._key, self._vocab_size, has_columns=self._has_columns) as opened:
                cached = opened if isinstance(opened, CachedTokens) else opened.commit(self._join(opened))
        except OnwardError:
            # A process that has finished takes the parts away, also from under one that is still at them.
            if (finished := find_entry(cache_folder(), self._key)) is None:
                raise
            cached = finished
        self._remove_parts()
        return cached

    def _take_part(self) -> None:
        """Returns when all that is left is in the hands of other processes."""
        groups = from_own_start(self._groups)
        for group in self._unread(groups):
            with locked(group.lock(), wait=False) as is_ours:
                if is_ours and not group.summary():
                    self._make_parts(group, wait=False)
        for group in self._unread(groups):
            if _size(group.spec.origins) > 2 * GROUP_BYTES and not group.spec.has_shards:
                self._make_parts(group, wait=False)

    def _join(self, writer: Writer) -> Tally:
        """Waits for the parts that others are making, and makes those that are missing or damaged."""
        tally = Tally()
        for done, group in enumerate(self._groups):
            self._shown.progress = f"joining, {100 * done // len(self._groups)}%"
            with locked(group.lock()):
                if not group.summary():
                    self._make_parts(group, wait=True)
            summary = group.summary()
            if summary is None:
                raise _taken_away(group)
            add_tally(tally, summary.tally, group.first_origin)
            for number in range(summary.parts):
                part = self._finished_part(group, number)
                writer.write(part.as_chunk())
                add_tally(tally, part.tally, group.first_origin)
        return tally

    def _remove_parts(self) -> None:
        for group in self._groups:
            shutil.rmtree(group.folder, ignore_errors=True)

    def _is_over(self) -> bool:
        """Whether another process has joined the parts already."""
        return times_published(cache_folder(), self._key) > self._damaged_entries

    def _unread(self, groups: Iterable[_Group]) -> Iterator[_Group]:
        return (group for group in groups if not self._is_over() and not group.summary())

    def _finished_part(self, group: _Group, number: int) -> CachedTokens:
        with locked(group.lock(number)):
            part = find_entry(group.folder, str(number))
        if part is None:
            self._make_parts(group, wait=True)
            part = find_entry(group.folder, str(number))
        if part is None:
            raise _taken_away(group)
        return part

    def _make_parts(self, group: _Group, *, wait: bool) -> None:
        """Reads all of the group's rows, which is quick beside tokenizing them, and makes the missing parts."""
        reader, count = RecordReader(group.spec, self._first_layout), 0
        is_there = find_entry if wait else times_published
        for count, write in enumerate(self._writers(group.spec, reader), 1):
            if self._is_over():
                return
            name = str(count - 1)
            with locked(group.lock(name), wait=wait) as is_ours:
                if is_ours and not is_there(group.folder, name):
                    with new_entry(group.folder, name, self._vocab_size, self._has_columns) as writer:
                        writer.commit(write(writer))
                    self._tokens += writer.token_count
                    self._shown.progress = f"{self._tokens:,} tokens so far in this process"
        summary = _Summary(parts=count, tally=reader.tally)
        write_checked(own_folder(PARTS, group.key) / _SUMMARY, summary.model_dump_json().encode())

    def _writers(self, spec: EntrySpec, reader: RecordReader) -> Iterator[Callable[[Writer], Tally]]:
        """For each part, a function that writes it. It holds only until the next one is taken."""
        if spec.has_shards:
            yield lambda writer: index_shards(spec, writer)
            return
        numbered = enumerate(RowTokenizer(spec, reader).batches(self._kind))
        for _, batches in itertools.groupby(numbered, lambda pair: pair[0] // PART_BATCHES):

            def write(writer: Writer, batches: Iterator[Any] = batches) -> Tally:
                tokenizer = RowTokenizer(spec, reader)
                for chunk in tokenizer.chunks(self._kind, (batch for _, batch in batches)):
                    writer.write(chunk)
                return tokenizer.tally

            yield write


def _taken_away(group: _Group) -> TemporaryError:
    return TemporaryError(f"{group.folder} was removed while the token cache was built.", "Run the same command again.")
