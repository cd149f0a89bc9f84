"""The entries of `data` and `eval_data`, loaded together: they share `max_length` and `max_samples`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.data.encoder import Encoder
from onward.data.entries import Entry, load_entry
from onward.data.formats.layout import Named
from onward.data.formats.recognise import named_fields
from onward.data.formats.records import DatasetFormat
from onward.data.origins import GivenRows, Origin, find_origins, short_name
from onward.data.records import EntrySpec
from onward.errors import InputError
from onward.settings.schema import Settings
from onward.settings.values import DataEntry


@dataclass(frozen=True)
class Loader:
    settings: Settings
    formats: Sequence[DatasetFormat]
    encoder: Encoder | None
    vocab_size: int
    rows: GivenRows
    commits: Mapping[str, str]
    system_prompt: str | None
    limit: int  # where a row is cut
    _origins: dict[tuple[int, bool], tuple[list[Origin], list[Path]]] = field(default_factory=dict)

    def load(self, max_length: int) -> tuple[list[Entry], list[Entry], int]:
        """The entries of data and of eval_data, and a max_length that holds their longest row.

        Rows are cut at the limit, so they are tokenized once, and give the same tokens as at the length returned.
        """
        while True:
            training, held_out = self._training(max_length), self._held_out(max_length)
            longest = max(entry.cached.tally.longest for entry in (*training, *held_out))
            if longest <= max_length:
                return training, held_out, max_length
            max_length = self._length_for(longest)  # plain text, and so its share of max_samples, follows it

    def _length_for(self, longest: int) -> int:
        tokens = self.settings.batch_tokens
        if not tokens:
            return longest
        for length in range(longest, min(self.limit, tokens) + 1):
            if tokens % length == 0:
                return length
        raise InputError(
            f"A held-out row has {longest:,} tokens, and no max_length that holds it divides batch_tokens {tokens}.",
            f"Use a multiple of {longest} for batch_tokens, or set max_length to cut the row.",
        )

    def _training(self, window: int) -> list[Entry]:
        """`max_samples` is shared evenly, and what a short entry leaves goes to those after it."""
        entries: list[Entry] = []
        given, left = self.settings.data, self.settings.max_samples
        for number, one in enumerate(given):
            share = None if left is None else left // (len(given) - number)
            entries.append(entry := self._load(number, window, share, held_out=False))
            if left is not None:
                left -= entry.samples
            if self.settings.batch_tokens and entry.kind != "text":
                raise InputError(
                    f"batch_tokens is for plain text, and {one.path} holds {entry.cached.tally.shapes[0]}.",
                    "Use batch_size: examples in one step.",
                )
        return entries

    def _held_out(self, window: int) -> list[Entry]:
        return [self._load(number, window, None, held_out=True) for number in range(len(self.settings.eval_data))]

    def _load(self, number: int, window: int, max_rows: int | None, *, held_out: bool) -> Entry:
        settings = self.settings
        group = settings.eval_data if held_out else settings.data
        named = named_fields(group[number], settings, self.formats)
        found, other_files = self._find(number, held_out=held_out)
        origins = found if held_out else self._not_held_out(found, named)
        spec = EntrySpec(
            origins,
            self.formats,
            named,
            settings,
            self.encoder,
            self.vocab_size,
            self.limit,
            max_rows,
            self.system_prompt,
        )
        return load_entry(_names(group)[number], group[number].path, spec, other_files, window=window, found=found)

    def _not_held_out(self, origins: list[Origin], named: Named) -> list[Origin]:
        """By checksum, which also finds a link or a copy. If none is left, the rows are left out one by one later."""
        held_out = {
            origin.checksum
            for number, given in enumerate(self.settings.eval_data)
            if named_fields(given, self.settings, self.formats) == named
            for origin in self._find(number, held_out=True)[0]
        }
        return [origin for origin in origins if origin.checksum not in held_out] or origins

    def _find(self, number: int, *, held_out: bool) -> tuple[list[Origin], list[Path]]:
        if (number, held_out) not in self._origins:
            given = (self.settings.eval_data if held_out else self.settings.data)[number]
            commit, output_dir = self.commits.get(given.path), Path(self.settings.output_dir)
            found = find_origins(given, self.rows, held_out=held_out, commit=commit, output_dir=output_dir)
            self._origins[number, held_out] = found
        return self._origins[number, held_out]


def _names(entries: Sequence[DataEntry]) -> list[str]:
    """Distinct, and fit to be part of a log's key."""
    chosen = [entry.name for entry in entries if entry.name]
    if repeated := [name for name in chosen if chosen.count(name) > 1]:
        raise InputError(f"Two entries are named {repeated[0]}.", "Give each a name of its own.")
    names: list[str] = []
    for entry in entries:
        name = stem = re.sub(r"[^\w-]+", "_", entry.name or short_name(entry)).strip("_") or "data"
        copies = 1
        while name in names or (name in chosen and name != entry.name):
            copies += 1
            name = f"{stem}_{copies}"
        names.append(name)
    return names
