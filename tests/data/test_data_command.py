import json

import pytest
from transformers import LlamaConfig

ROWS = [
    {"prompt": "Hi", "completion": "Yo\x1b[2J"},
    {"prompt": "é", "completion": "x" * 20},
    {"prompt": "", "completion": ""},
]


@pytest.fixture
def show(cli, write):
    LlamaConfig(vocab_size=258).save_pretrained("model")

    def show(rows, *flags):
        return cli("data", "--model", "model", "--from-scratch", "--data", write("rows.jsonl", rows), *flags)

    return show


def test_json_gives_the_counts_and_the_spans(show):
    result = show(ROWS, "--tokenizer", "bytes", "--max-length", 16, "--json")
    summary = json.loads(result.stdout)
    expected = {"rows": 3, "examples": 2, "skipped": 1, "truncated": 1, "tokens": 26, "supervised_tokens": 7 + 13}
    assert {key: summary[key] for key in expected} == expected
    assert [one["examples"] for one in summary["lengths"]] == [1, 0, 0, 0, 0, 0, 1]
    assert summary["shown"][1]["spans"] == [
        {"text": "é\n", "supervised": False},
        {"text": "x" * 13, "supervised": True},
    ]


def test_the_text_marks_the_spans_and_cannot_drive_the_terminal(show):
    result = show(ROWS, "--tokenizer", "bytes")
    assert result.returncode == 0
    assert "Hi\n[[Yo\\x1b[2J<|endoftext|>]]" in result.stdout
    assert "1 row skipped: an empty completion (first: rows.jsonl, line 3)" in result.stdout


def test_ids_are_shown_where_there_is_no_tokenizer(show):
    assert "5 6[[ 7]]" in show([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]).stdout


def test_classes_are_shown_by_name(show):
    rows = [{"text": "good", "label": "up"}, {"text": "bad", "label": "down"}]
    assert "class up\ngood" in show(rows, "--tokenizer", "bytes", "--task", "classify").stdout


def test_a_broken_row_exits_2_with_nothing_on_stdout(show):
    result = show('{"text": "a"}\n{oops\n', "--tokenizer", "bytes", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "rows.jsonl, line 2" in result.stderr


def test_the_documents_of_an_example_are_shown_apart(show):
    shown = show([{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}]).stdout
    assert "4 tokens in 2 documents" in shown
    assert "Document 1\n5[[ 6]]\nDocument 2\n7[[ 8]]\n" in shown
