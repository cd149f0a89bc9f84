"""One entry of `data` or `eval_data`: its tokens, from the cache or into it, and its account."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onward.console import counted
from onward.data.cache import CachedTokens, cached_tokens
from onward.data.counts import Counts, RowIssue
from onward.data.datasets import MIN_PACKED_LENGTH, ClassifiedDocuments, Cut, Documents, PackedText, combined
from onward.data.formats.records import FormatKind
from onward.data.origins import Origin
from onward.data.readers import READERS
from onward.data.readers.plain import read_plain_text
from onward.data.records import EntrySpec, RecordReader
from onward.data.rows import place
from onward.data.tokenize import build
from onward.errors import InputError

# Raise this with any change to the tokens that a row gives, so that no older cache is taken for a current one.
TOKEN_RULES = 4
_LISTED_FILES = 4


@dataclass(frozen=True)
class Entry:
    name: str
    spec: EntrySpec
    kind: FormatKind
    cached: CachedTokens
    other_files: Sequence[Path]
    window: int  # the length that plain text is cut into
    found: Sequence[Origin]  # the spec's origins, and those that are left out because they are held out

    @property
    def checksum(self) -> str:
        rendered = filter(None, [self.cached.tally.rendered])
        return combined(*(origin.checksum for origin in self.found), *rendered)

    def source(self, class_numbers: Mapping[str, int]) -> Cut:
        if self.kind == "classes":
            return ClassifiedDocuments(self.cached, class_numbers)
        if self.kind == "supervised":
            return Documents(self.cached)
        return PackedText(self.cached, self.window, self.spec.max_rows if self.has_text_files else None)

    @property
    def samples(self) -> int:
        """What the entry takes of `max_samples`."""
        return max(self.cached.tally.rows, len(self.source({})) if self.has_text_files else 0)

    @property
    def longest_document(self) -> int:
        """Plain text counts as if each example were one document."""
        if self.kind == "text":
            return min(self.window, len(self.cached.tokens))
        return self.cached.tally.longest

    @property
    def has_text_files(self) -> bool:
        """The one row of a text file may be a whole corpus, so there `max_samples` limits the examples as well."""
        return any(READERS.get(origin.format) is read_plain_text for origin in self.spec.origins)

    def counts(self, source: Cut) -> Counts:
        tally = self.cached.tally
        return Counts(
            rows=tally.rows,
            examples=len(source),
            skipped=sum(finding.count for finding in tally.skipped.values()),
            truncated=sum(finding.count for finding in tally.truncated.values()),
            tokens=int(source.lengths.sum()),
            supervised_tokens=source.count_targets() if isinstance(source, PackedText) else tally.targets,
            reasons={reason: finding.count for reason, finding in tally.skipped.items()},
            remarks={what: finding.count for what, finding in tally.remarks.items()},
        )

    def notes(self, counts: Counts) -> list[str]:
        tally = self.cached.tally
        rows, examples = counted(tally.rows, "row"), counted(counts.examples, "example")
        lines = [f"{rows} of {' and '.join(tally.shapes)}: {examples}, {counts.tokens:,} tokens"]
        if len(names := [origin.name for origin in self.spec.origins]) > 1:  # a folder may also hold the test split
            listed = names if len(names) <= _LISTED_FILES else [*names[: _LISTED_FILES - 1], "...", names[-1]]
            lines.append(f"{len(names):,} files: {', '.join(listed)}")
        if left_out := [origin.name for origin in self.found if origin.name not in names]:
            lines.append(f"{counted(len(left_out), 'file')} of eval_data left out of training (first: {left_out[0]})")
        if tally.cut_short or (self.kind == "text" and self.source({}).ends[-1] < len(self.cached.tokens)):
            lines.append("max_samples leaves the rest out")
        lines += self.findings("skipped", tally.skipped) + self.findings("truncated", tally.truncated)
        lines += [f"{what}: {finding.count:,} ({self.first(finding)})" for what, finding in tally.remarks.items()]
        lines += tally.advice
        if self.spec.settings.train_on != "responses" and (self.kind != "supervised" or tally.pretokenized):
            lines.append("train_on has no effect here: it is for prompts and chats")
        if self.other_files:
            lines.append(f"files and folders passed over: {len(self.other_files):,} (first: {self.other_files[0]})")
        return [f"{self.name}: {line}" for line in lines]

    def findings(self, verb: str, findings: Mapping[str, RowIssue]) -> list[str]:
        return [f"{counted(one.count, 'row')} {verb}: {why} ({self.first(one)})" for why, one in findings.items()]

    def first(self, finding: RowIssue) -> str:
        return f"first: {place(self.spec.origins[finding.origin].name, finding.position)}"


def load_entry(
    name: str, path: str, spec: EntrySpec, other_files: Sequence[Path], *, window: int, found: Sequence[Origin]
) -> Entry:
    kind = RecordReader(spec).first_kind()
    if kind is None:
        raise InputError(f"{path} has no rows, so there is nothing to supervise.", "Give a file with data in it.")
    if kind == "text" and window < MIN_PACKED_LENGTH:
        raise InputError(f"max_length {window} is too short for text.", f"Use {MIN_PACKED_LENGTH} or more.")
    cached = cached_tokens(_key(spec, kind), spec.vocab_size, partial(build, spec, kind, name))
    entry = Entry(name, spec, kind, cached, other_files, window, found)
    if not len(cached.ends):
        reasons = "".join(f"\n  {line}" for line in entry.findings("skipped", cached.tally.skipped))
        raise InputError(f"{path} has nothing to supervise.{reasons}", _remedy(" ".join(cached.tally.skipped)))
    return entry


def _key(spec: EntrySpec, kind: FormatKind) -> str:
    # Plain text is cut when it is read, so one entry serves every max_length.
    settings = spec.settings
    cutting = None if kind == "text" else (spec.max_length, settings.train_on)
    prompting = (spec.system_prompt, json.dumps(settings.chat_template_kwargs), settings.prompt_separator)
    content = [(origin.format, origin.checksum) for origin in spec.origins]
    tokenizer = spec.encoder.fingerprint if spec.encoder else None
    formats = [shape.name for shape in spec.formats]
    parts = [
        TOKEN_RULES,
        formats,
        content,
        tokenizer,
        spec.vocab_size,
        spec.named,
        kind,
        cutting,
        prompting,
        spec.max_rows,
    ]
    return combined(json.dumps(parts, sort_keys=True))


def _remedy(reasons: str) -> str:
    if "max_length" in reasons:
        return "Raise max_length, or shorten the prompts."
    if "chat template" in reasons:
        return "Set chat_template to one that writes these chats in full, or mend the rows."
    if "images" in reasons:
        return "Give rows of text alone."
    return "Give rows with text to learn, and check that the field keys name the right fields."
