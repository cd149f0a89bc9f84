"""Parquet files and datasets give the values that the same rows have in JSON."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from onward.data.origins import find_origins
from onward.data.rows import Reading
from onward.errors import InputError
from onward.settings.values import DataEntry

CALL = {"b": None, "a": [1, {"c": None}]}


def read(path, given=None):
    [origin], _ = find_origins(DataEntry(path=path), given or {}, held_out=False)
    return origin, [row.fields for row in origin.read(Reading())]


def saved(columns, features=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(pa.table(columns, metadata=metadata), "rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([json.dumps(CALL)], pa.json_()), CALL),
        (pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(CALL)], pa.json_())), [CALL]),
        (pa.array([[("b", None), ("a", "x")]], pa.map_(pa.string(), pa.string())), {"b": None, "a": "x"}),
        (pa.array([[None, {"a": 1}, {"b": 2}]]), [None, {"a": 1}, {"b": 2}]),
        (pa.array([{"a": 1, "b": None}]), {"a": 1, "b": None}),
        (pa.array([{"bytes": None, "path": None}], pa.struct({"bytes": pa.binary(), "path": pa.string()})), {}),
        (pa.array([["é".encode()]], pa.large_list(pa.large_binary())), ["é"]),
        (pa.array([b"a"]).dictionary_encode(), "a"),
        (pa.array([datetime.date(2020, 1, 2)]), "2020-01-02"),
        (pa.array([datetime.datetime(2020, 1, 2, 3, 4)]), "2020-01-02T03:04:00"),
        (pa.array([decimal.Decimal("1.25")]), 1.25),
        (pa.array([0.1], pa.float32()), 0.1),
    ],
)
def test_a_value_is_what_json_would_hold(column, expected):
    _, rows = read(saved({"value": column, "__index_level_0__": [7]}))
    assert json.dumps(rows) == json.dumps([{"value": expected}])


def test_the_features_in_a_files_metadata_count():
    features = {
        "label": {"_type": "ClassLabel", "names": ["world", "sport"]},
        "calls": {"_type": "List", "feature": {"arguments": {"_type": "Json"}}},
    }
    origin, rows = read(saved({"label": [1, -1], "calls": [[{"arguments": json.dumps(CALL)}], None]}, features))
    assert rows == [{"label": "sport", "calls": [{"arguments": CALL}]}, {"label": None, "calls": None}]
    assert origin.class_names == {"label": ["world", "sport"]}
    with pytest.raises(InputError, match="row 2: the class 2 is not among"):
        read(saved({"label": [1, 2]}, features))


def test_a_dataset_gives_the_same_rows_in_every_form():
    datasets = pytest.importorskip("datasets")
    features = {"label": datasets.ClassLabel(names=["world", "sport"]), "call": datasets.Json()}
    rows = datasets.Dataset.from_list([{"label": 1, "call": CALL}], features=datasets.Features(features))
    rows.to_parquet("rows.parquet")
    datasets.DatasetDict(train=rows, test=rows.map(lambda _: {"label": 0})).save_to_disk("saved")
    for path in ("rows.parquet", "hf:saved", "saved", "given"):
        origin, found = read(path, {"given": rows.with_format("torch")})
        assert found == [{"label": "sport", "call": CALL}]
        assert origin.class_names == {"label": ["world", "sport"]}
    assert read("given", {"given": rows.with_format("torch", columns=["label"])})[1] == [{"label": "sport"}]
    assert read("given", {"given": rows.with_transform(lambda _: {"text": ["made"]})})[1] == [{"text": "made"}]
