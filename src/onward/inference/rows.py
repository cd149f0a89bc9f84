"""The rows that a model is given: files, or rows from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.data.encoder import Encoder
from onward.data.entries import Entry, EntryLoader
from onward.data.formats.recognise import KNOWN_FIELDS
from onward.data.formats.records import DatasetFormat
from onward.data.origins import GivenRows, find_origins
from onward.data.rows import Reading, folded
from onward.data.system_prompt import read_system_prompt
from onward.errors import InputError
from onward.inference.source import FIELD_KEYS, Source
from onward.recipe.inputs import DEFAULT_MAX_LENGTH, longest_default
from onward.settings.inference import InferenceSettings
from onward.settings.load import validated
from onward.settings.values import DataEntry

Data = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_GIVEN = "<data>"


@dataclass(frozen=True)
class Rows:
    entry: DataEntry
    given: GivenRows

    @classmethod
    def of_objects(cls, rows: Iterable[Mapping[str, Any]]) -> "Rows":
        return cls(DataEntry(path=_GIVEN), {_GIVEN: rows if hasattr(rows, "features") else list(rows)})


def find_rows(data: Data, source: Source, options: InferenceSettings) -> Rows:
    """`data` is a path, an entry as in a config, or the rows themselves."""
    if isinstance(data, str | os.PathLike | Mapping):
        rows = Rows(validated(DataEntry, data if isinstance(data, Mapping) else {"path": data}), {})
    else:
        rows = Rows.of_objects(data)
    named = {key: name for key in FIELD_KEYS if (name := getattr(rows.entry, key) or getattr(options, key))}
    return Rows(rows.entry.model_copy(update=named or _fields_of_run(rows, source.fields)), rows.given)


def _fields_of_run(rows: Rows, fields: Mapping[str, str]) -> dict[str, str]:
    """Those that the first row has. Rows of another dataset format are recognised as usual."""
    if not fields:
        return {}
    names = {key: name.split(",") for key, name in fields.items()}
    reading = Reading(tuple(name for some in names.values() for name in some), KNOWN_FIELDS)
    origins, _ = find_origins(rows.entry, rows.given, held_out=True)
    first = next((row for origin in origins for row in origin.read(reading)), None)
    present = set(map(folded, first.fields if first else ()))
    return {key: fields[key] for key, some in names.items() if present.issuperset(map(folded, some))}


def tokenized(rows: Rows, source: Source, formats: Sequence[DatasetFormat]) -> Entry:
    """As `eval_data` would be in training."""
    settings, model = source.settings.model_copy(update={"eval_data": (rows.entry,)}), source.inputs
    limit = settings.max_length or longest_default(model)
    loader = EntryLoader(
        settings=settings,
        formats=formats,
        encoder=None if model.tokenizer is None else Encoder(model.tokenizer),
        vocab_size=model.model_spec.config.get_text_config().vocab_size,
        rows=rows.given,
        commits={},
        system_prompt=read_system_prompt(settings.system_prompt)[0],
        limit=limit,
        keep_columns=False,
        keep_questions=False,
        asks=False,
    )
    _, [entry], _ = loader.load(settings.max_length or min(DEFAULT_MAX_LENGTH, limit))
    return entry


def require_tokenizer(source: Source) -> Any:
    if source.inputs.tokenizer is None:
        raise InputError(f"{source.settings.model} has no tokenizer, which text needs.", "Set tokenizer.")
    return source.inputs.tokenizer
