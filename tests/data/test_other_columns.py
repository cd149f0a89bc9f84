"""A task may ask for the columns that a row's dataset format does not use."""

from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from onward.data import tokenize
from onward.data.cache import cache_folder
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from onward.tasks import TASKS
from support.tiny import write_model

ROWS = [{"prompt": f"q{n}", "completion": "a" * n, "number": n, "checks": {"é": [n, 0.5]}} for n in range(9)]
KEPT = [{"number": n, "checks": {"é": [n, 0.5]}} for n in range(1, 9)]  # the first row has nothing to learn


def extras(dataset):
    return [example.extras for example in dataset]


def test_each_example_has_its_own_rows_columns_from_any_source(prepare, monkeypatch):
    monkeypatch.setattr(tokenize, "_BATCH_ITEMS", 3)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    given = [{**row, "number": np.int64(row["number"])} for row in ROWS]
    for source in (ROWS, ROWS, "rows.parquet", "given"):  # the second comes from the cache
        data = prepare(source, rows={"given": given}, keep_columns=True)
        assert extras(data.source) == KEPT
    assert data.source[-1].extras == KEPT[-1]
    assert isinstance(data.source.cached.columns.base, np.memmap)
    assert not any(path.stat().st_mode & 0o077 for path in cache_folder().rglob("*"))


def test_columns_follow_their_rows_past_truncation_and_into_the_held_out_share(prepare):
    rows = [{**row, "prompt": "long" * 9} if row["number"] == 4 else row for row in ROWS]
    data = prepare(rows, keep_columns=True, eval_fraction=0.3, max_length=20)
    examples = [*data.source, *data.evaluation["rows"]]
    assert sorted(one.extras["number"] for one in examples) == [1, 2, 3, 5, 6, 7, 8]
    assert all(chr(one.input_ids[1]) == str(one.extras["number"]) for one in examples)


def test_a_classifiers_rows_keep_theirs_and_plain_text_has_none(prepare):
    rows = [{"text": f"t{n}", "label": label, "id": n} for n, label in enumerate([0, -1, 2, 1])]
    assert extras(prepare(rows, keep_columns=True, task="classify").source) == [{"id": 0}, {"id": 2}, {"id": 3}]
    assert extras(prepare(rows, keep_columns=True).source) == [{}]


def test_a_column_counts_as_data_only_for_a_task_that_keeps_it(prepare):
    changed = [{**row, "number": 0} for row in ROWS]
    assert prepare(ROWS).source.fingerprint == prepare(changed).source.fingerprint
    assert extras(prepare(ROWS).source) == [{}] * 8
    assert not list(cache_folder().glob("*/column*"))
    assert len({prepare(rows, keep_columns=True).source.fingerprint for rows in (ROWS, changed)}) == 2


def test_damaged_columns_are_built_again(prepare):
    prepare(ROWS, keep_columns=True)
    [path] = cache_folder().glob("*/columns.bin")
    path.write_bytes(path.read_bytes().replace(b"1", b"7"))
    assert extras(prepare(ROWS, keep_columns=True).source) == KEPT


def test_a_value_that_json_cannot_hold_is_refused(refusal):
    message = refusal("given", rows={"given": [{**ROWS[1], "file": Path("a")}]}, keep_columns=True)
    assert "given, row 1" in message
    assert "cannot be stored as JSON" in message


@pytest.mark.parametrize("keeps", [False, True])
def test_the_task_decides(keeps, write, monkeypatch):
    monkeypatch.setattr(TASKS["lm"], "keeps_columns", keeps)
    settings = load_settings(overrides={"model": str(write_model(Path("model"))), "data": write("rows.jsonl", ROWS)})
    assert extras(load_inputs(settings).data.source) == (KEPT if keeps else [{}] * 8)
