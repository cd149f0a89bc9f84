"""From the settings to the examples that a run trains and evaluates on."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from onward.console import counted
from onward.core.examples import Source
from onward.core.seeds import derive_seed, shuffled
from onward.data.counts import Counts, total
from onward.data.encoder import Encoder
from onward.data.entries import Entry, load_entry
from onward.data.origins import GivenRows, find_origins, short_name
from onward.data.reader import EntrySpec
from onward.data.shapes.recognise import named_fields
from onward.data.sources import Concatenation, Selection, combined
from onward.data.system_prompt import read_system_prompt
from onward.errors import InputError
from onward.settings.schema import Settings
from onward.settings.values import DataEntry

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_LISTED_CLASSES = 10


@dataclass(frozen=True)
class Part:
    """What one entry of `data` gives to training."""

    name: str
    source: Source
    weight: float | None


@dataclass(frozen=True)
class PreparedData:
    train: tuple[Part, ...]
    source: Source  # the parts, one after another
    evaluation: dict[str, Source]
    label_names: tuple[str, ...]
    pretokenized: bool
    counts: Counts  # of `data`, before a share is held out
    notes: tuple[str, ...]
    fingerprints: dict[str, str]  # of content alone, so that a moved file is no change
    commits: dict[str, str]  # of the data sets from the Hub, by their entry's path
    files: tuple[Path, ...]  # all that were read
    system_prompt: str | None  # the setting's text
    forms: tuple[str, ...]  # of the training examples, among: text, prompt, chat, ids, class, pair
    longest_document: int  # in tokens, held-out data included


def prepare_data(
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    vocab_size: int,
    rows: GivenRows | None = None,
    commits: Mapping[str, str] | None = None,
    labels: Sequence[str] = (),
) -> PreparedData:
    """`settings.max_length` must be resolved. An entry whose path is a key of `rows` is read from there."""
    _check_settings(settings)
    system_prompt, prompt_file = read_system_prompt(settings.system_prompt)
    encoder = None if tokenizer is None else Encoder(tokenizer)
    loader = _Loader(settings, encoder, vocab_size, rows or {}, commits or {}, system_prompt)
    training, held_out = loader.training(), loader.held_out()
    label_names = _label_names(training, held_out) if settings.task == "classify" else ()

    parts, evaluation, counts, notes = [], {}, [], []
    for entry, given in zip(training, settings.data, strict=True):
        source = entry.source(label_names)
        counts.append(entry.counts(source))
        notes += entry.notes(counts[-1])
        if settings.eval_fraction:
            source, evaluation[entry.name] = _hold_out(source, entry.name, settings)
            notes.append(f"{entry.name}: {counted(len(evaluation[entry.name]), 'example')} held out for evaluation")
        parts.append(Part(entry.name, source, given.weight))
    for entry in held_out:
        evaluation[entry.name] = entry.source(label_names)
        notes += [f"evaluation set {line}" for line in entry.notes(entry.counts(evaluation[entry.name]))]
    for name, source in evaluation.items():
        if settings.eval_max_samples and len(source) > settings.eval_max_samples:
            evaluation[name] = _split(source, settings.eval_max_samples, derive_seed(settings.seed, "evaluated"))[1]
            notes.append(f"{name}: eval_max_samples keeps {len(evaluation[name]):,} of {len(source):,} examples")
    if label_names:
        more = ", ..." if len(label_names) > _LISTED_CLASSES else ""
        notes.append(f"{len(label_names):,} classes: {', '.join(label_names[:_LISTED_CLASSES])}{more}")

    origins = [origin for entry in (*training, *held_out) for origin in entry.spec.origins]
    return PreparedData(
        train=tuple(parts),
        source=parts[0].source if len(parts) == 1 else Concatenation([part.source for part in parts]),
        evaluation=evaluation,
        label_names=label_names,
        pretokenized=any(entry.cached.tally.pretokenized for entry in (*training, *held_out)),
        counts=total(counts),
        notes=tuple(notes),
        fingerprints=_fingerprints(settings, tokenizer, training, held_out),
        commits={origin.name: origin.commit for origin in origins if origin.commit},
        files=tuple(filter(None, [*(origin.path for origin in origins), prompt_file])),
        system_prompt=system_prompt,
        forms=tuple(dict.fromkeys(form for entry in training for form in entry.cached.tally.forms)),
        longest_document=max(entry.longest_document for entry in (*training, *held_out)),
    )


@dataclass(frozen=True)
class _Loader:
    settings: Settings
    encoder: Encoder | None
    vocab_size: int
    rows: GivenRows
    commits: Mapping[str, str]
    system_prompt: str | None

    def training(self) -> list[Entry]:
        """`max_samples` is shared evenly, and what a short entry leaves goes to those after it."""
        entries: list[Entry] = []
        given, left = self.settings.data, self.settings.max_samples
        for name, one in zip(_names(given), given, strict=True):
            share = None if left is None else left // (len(given) - len(entries))
            entries.append(entry := self._load(name, one, share, held_out=False))
            if left is not None:
                left -= entry.samples
            if self.settings.batch_tokens and entry.kind != "text":
                raise InputError(
                    f"batch_tokens is for plain text, and {one.path} holds {entry.cached.tally.shapes[0]}.",
                    "Use batch_size: examples in one step.",
                )
        return entries

    def held_out(self) -> list[Entry]:
        given = self.settings.eval_data
        return [self._load(name, one, None, held_out=True) for name, one in zip(_names(given), given, strict=True)]

    def _load(self, name: str, given: DataEntry, max_rows: int | None, *, held_out: bool) -> Entry:
        settings = self.settings
        assert settings.max_length is not None
        named = named_fields(given, settings)
        origins, other_files = find_origins(
            given,
            self.rows,
            held_out=held_out,
            commit=self.commits.get(given.path),
            output_dir=Path(settings.output_dir),
        )
        spec = EntrySpec(
            origins, named, settings, self.encoder, self.vocab_size, settings.max_length, max_rows, self.system_prompt
        )
        return load_entry(name, given.path, spec, other_files)


def _check_settings(settings: Settings) -> None:
    tokens, length = settings.batch_tokens, settings.max_length
    if tokens and length and tokens % length:
        raise InputError(
            f"batch_tokens {tokens} is no multiple of max_length {length}.",
            f"Use one that is, such as {max(1, round(tokens / length)) * length}.",
        )
    unweighted = [entry.path for entry in settings.data if entry.weight is None]
    if 0 < len(unweighted) < len(settings.data):
        raise InputError(
            f"Some entries of data have a weight, and {unweighted[0]} has none.",
            "Give every entry a weight, or none: without weights, each example is seen once an epoch.",
        )
    if any(entry.weight for entry in settings.eval_data):
        raise InputError("An entry of eval_data has a weight, but each gets a loss of its own.", "Leave it out.")
    if settings.max_samples and settings.max_samples < len(settings.data):
        raise InputError(f"max_samples is less than the {len(settings.data)} entries of data.", "Raise it.")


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


def _label_names(training: Sequence[Entry], held_out: Sequence[Entry]) -> tuple[str, ...]:
    labels = {label for entry in training for label in entry.cached.tally.classes}
    if len(labels) < 2:
        raise InputError(
            f"Every row of data has the same label, {min(labels)!r}.",
            "Check label_field. If the file is sorted by class, max_samples reads only its first rows.",
        )
    for entry in held_out:
        for label, finding in entry.cached.tally.classes.items():
            if label not in labels:
                raise InputError(
                    f"eval_data has the label {label!r}, which no row of data has ({entry.first(finding)}).",
                    "Spell the labels alike in both, or remove those rows.",
                )
    return tuple(sorted(labels, key=lambda label: (float(label) if _NUMBER.fullmatch(label) else np.inf, label)))


def _hold_out(source: Source, name: str, settings: Settings) -> tuple[Source, Source]:
    if len(source) < 2:
        raise InputError(
            f"{name} gives a single example, so eval_fraction would leave none to train on.",
            "Give more data, a shorter max_length for plain text, or eval_data in place of eval_fraction.",
        )
    count = min(max(1, round(settings.eval_fraction * len(source))), len(source) - 1)
    return _split(source, count, derive_seed(settings.seed, "held out"))


def _split(source: Source, count: int, seed: int) -> tuple[Source, Source]:
    """The rest, and `count` examples drawn by the seed; each in the source's order."""
    drawn = np.zeros(len(source), dtype=bool)
    drawn[shuffled(np.arange(count, dtype=np.int64), len(source), seed)] = True
    return Selection(source, np.flatnonzero(~drawn)), Selection(source, np.flatnonzero(drawn))


def _fingerprints(
    settings: Settings, tokenizer: PreTrainedTokenizerBase | None, training: list[Entry], held_out: list[Entry]
) -> dict[str, str]:
    groups = {"data": training, "eval_data": held_out}
    fingerprints = {key: combined(*(entry.checksum for entry in group)) for key, group in groups.items() if group}
    if settings.chat_template and tokenizer is not None:
        fingerprints["chat_template"] = combined(json.dumps(tokenizer.chat_template, sort_keys=True))
    if system_prompt := training[0].spec.system_prompt:
        fingerprints["system_prompt"] = combined(system_prompt)
    return fingerprints
