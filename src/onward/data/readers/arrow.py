"""Arrow's typed values as those that JSON would hold, so that the same rows give the same tokens from either."""

import datetime
import decimal
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from pyarrow import types

from onward.data.rows import BadRow, Reading, too_deep

Features = Mapping[str, Any]  # as `datasets` writes them into a file's metadata
_Convert = Callable[[Any], Any]

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_STRUCT_ARGUMENTS = "tables that hold tool arguments as a struct, which keeps neither their order nor a null among them"


def stored_features(schema: Any) -> Features:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return features if isinstance(features, dict) else {}


def class_names(schema: Any, features: Features) -> dict[str, list[str]]:
    """For each column of numbered classes, their names in order."""
    columns = {column.name: _names(column.type, features.get(column.name)) for column in schema}
    return {column: names for column, names in columns.items() if names}


def plain_rows(batches: Iterable[Any], features: Features, reading: Reading) -> Iterator[dict[str, Any]]:
    converters: dict[str, _Convert] = {}
    schema = None
    for batch in batches:
        if batch.schema != schema:
            schema = batch.schema
            if any(_has_struct_arguments(column.type) for column in schema):
                reading.remark(_STRUCT_ARGUMENTS, "")
            for name, count in Counter(schema.names).items():
                if count > 1:
                    raise BadRow(f"{count} columns are named {name!r}", "Give each its own name.")
            columns = [column for column in schema if not _PANDAS_INDEX.fullmatch(column.name)]
            converters = {column.name: _converter(column.type, features.get(column.name)) for column in columns}
        for row in batch.to_pylist():
            yield {name: convert(row[name]) for name, convert in converters.items()}


def _has_struct_arguments(kind: Any) -> bool:
    members = [kind.field(index) for index in range(kind.num_fields)]
    if any(one.name == "arguments" and types.is_struct(one.type) and one.type.num_fields > 1 for one in members):
        return True
    return any(_has_struct_arguments(member.type) for member in members)


def _kind(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _names(kind: Any, feature: Any) -> list[str]:
    # Another program may have replaced the numbers and kept the metadata. pandas makes floats of those with gaps.
    if _kind(feature) == "ClassLabel" and (types.is_integer(kind) or types.is_floating(kind)):
        return [str(name) for name in feature.get("names") or ()]
    return []


def _same(value: Any) -> Any:
    return value


def _converter(kind: Any, feature: Any) -> _Convert:
    convert = _converter_of_values(kind, feature)
    if convert is _same:
        return _same
    return lambda value: None if value is None else convert(value)


def _converter_of_values(kind: Any, feature: Any) -> _Convert:
    if types.is_dictionary(kind):
        return _converter_of_values(kind.value_type, feature)
    if getattr(kind, "extension_name", "") == "arrow.json" or _kind(feature) == "Json":
        return _from_json
    if getattr(kind, "extension_name", "") == "arrow.uuid":
        return str
    names = _names(kind, feature)
    if names:
        return lambda number: class_name(number, names)
    if types.is_struct(kind):
        return _struct_converter(kind, feature)
    if types.is_map(kind):
        key, item = _converter(kind.key_type, None), _converter(kind.item_type, None)
        return lambda pairs: {str(key(name)): item(value) for name, value in pairs}
    if types.is_nested(kind) and not types.is_union(kind):
        return _list_converter(kind, feature)
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind):
        return _from_bytes
    if types.is_decimal(kind):
        return _from_decimal
    if types.is_temporal(kind):
        return _from_time
    if types.is_float32(kind):
        return lambda number: float(str(np.float32(number)))  # 0.1, and not 0.10000000149
    return _same


def _list_converter(kind: Any, feature: Any) -> _Convert:
    if isinstance(feature, list) and feature:
        inner = feature[0]
    else:
        inner = feature.get("feature") if isinstance(feature, dict) else None
    convert = _converter(kind.value_type, inner)
    if convert is _same or types.is_floating(kind.value_type):  # an embedding is long, and is never text
        return _same
    return lambda items: [convert(item) for item in items]


def _struct_converter(kind: Any, feature: Any) -> _Convert:
    """Arrow gives every object each key that any of them has, which a template would print as null."""
    inner = feature if isinstance(feature, dict) else {}
    members = {member.name: _converter(member.type, inner.get(member.name)) for member in kind}
    # A key that never has a value is there only because some row wrote a null under it.
    always_null = {member.name for member in kind if types.is_null(member.type)}

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        nulls = {name for name, item in value.items() if item is None}
        padding = set() if nulls <= always_null and len(nulls) < len(value) else nulls
        return {name: members[name](item) for name, item in value.items() if name not in padding}

    return convert


def class_name(number: float, names: list[str]) -> str | None:
    if number == -1 or np.isnan(number):  # `datasets` marks a row without a class by -1
        return None
    if not 0 <= number < len(names) or number != int(number):
        raise BadRow(
            f"the class {number} is not among the {len(names)} that the dataset's features name",
            "Mend the row, or save the dataset again with the right ClassLabel.",
        )
    return names[int(number)]


def _from_json(text: Any) -> Any:
    if not isinstance(text, str | bytes):
        return text
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise BadRow("a value of the JSON type is not valid JSON") from None


def _from_bytes(value: bytes) -> str | bytes:
    """Some writers do not mark their strings as such. What is not text is refused where a text is needed."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def _from_decimal(value: decimal.Decimal) -> int | float | str:
    if "." not in str(value):
        return int(value)
    return float(value) if decimal.Decimal(str(float(value))) == value else str(value)


def _from_time(value: Any) -> str:
    # Readers of JSON and CSV make a timestamp of a date.
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
