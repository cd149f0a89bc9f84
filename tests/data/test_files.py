import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from onward.data.readers import json_rows
from onward.data.readers.opening import zstd
from onward.data.rows import MAX_ROW_CHARACTERS

ROWS = [
    {"prompt": 'Say "hi", please', "completion": "hi; café"},
    {"prompt": "Two\nlines", "completion": "a\tb"},
    {"prompt": "Last", "completion": "one"},
]
LEARNT = ["hi; café<|endoftext|>", "a\tb<|endoftext|>", "one<|endoftext|>"]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), before=(), after=()):
    text = io.StringIO()
    rows = [*before, header, *(row.values() for row in ROWS), *after]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(row for row in rows if row is not None)
    return text.getvalue()


def as_windows_saves(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


def long_window(content):
    """As `zstd --long=31` packs a stream: the frame asks for 2 GiB, however little it holds."""
    header = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])
    return header + (len(content) << 3 | 1).to_bytes(3, "little") + content


def arrow(new_writer):
    sink, rows = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with new_writer(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


SAME_ROWS = {
    "plain.jsonl": LINES,
    "WINDOWS.JSONL": as_windows_saves("\n" + LINES.replace("\n", "\n\n").rstrip()),
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.csv.zst": pyarrow.compress(table().encode(), "zstd", asbytes=True),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "excel.csv": as_windows_saves("sep=;\n" + table(";", ("Prompt", " COMPLETION "))),
    "titled.csv": table(before=[["Export, March"], []], after=[["", ""], []]),
    "padded.csv": table(";", before=[["Export", ""], ["", ""]]),
    "typed.csv": 'prompt, completion\n"Say ""hi"", please", hi; café\n"Two\nlines", "a\tb"\nLast, one\n',
    "plain.parquet": parquet(ROWS),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "long.jsonl.zst": long_window(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstd.compress(line.encode()) for line in LINES.splitlines(keepends=True)),
    "joined.jsonl": b"".join(as_windows_saves(line) for line in LINES.splitlines(keepends=True)),
    "numbers.json": json.dumps([{**row, "score": float("nan"), "top": float("inf"), "id": 10**30} for row in ROWS]),
    "wide title.csv": "Export, March\n" + table(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_format_gives_the_same_examples(name, prepare, write, learnt):
    data = prepare(write(name, SAME_ROWS[name]))
    assert learnt(data) == LEARNT
    assert data.counts.rows == 3
    assert data.source.fingerprint == prepare(ROWS).source.fingerprint


def test_json_is_read_across_the_edges_of_its_window(prepare, refusal, write, learnt, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK_CHARACTERS", 7)
    for name in ("plain.jsonl", "list.json", "list.jsonl"):
        assert learnt(prepare(write(name, SAME_ROWS[name]))) == LEARNT
    assert "line 4" in refusal(write("broken.jsonl", LINES + "{oops}\n"))


def test_a_table_without_a_header_has_numbered_columns(prepare, refusal, write, learnt):
    path = write("bare.csv", table(header=None))
    assert learnt(prepare(path, prompt_field=1, completion_field=2)) == LEARNT
    assert "2 ('hi; café')" in refusal(path)


@pytest.mark.parametrize("header", ["", "Class Index,Title\n", "label,text\n"])
def test_a_header_is_not_a_row_when_columns_are_given_by_number(header, prepare, write):
    data = prepare(write("news.csv", header + "1,a\n2,question\n1,c\n"), task="classify", text_field=2, label_field=1)
    assert (data.counts.rows, data.label_names) == (3, ("1", "2"))


def test_a_table_of_one_column_keeps_its_semicolons(prepare, write, learnt):
    assert learnt(prepare(write("one.csv", "text\n" + "xa; b\n" * 9)))[0].startswith("a; b<|endoftext|>")


def test_a_tsv_may_hold_quotes_as_plain_text(prepare, write, learnt):
    path = write("raw.tsv", 'prompt\tcompletion\na\t"Hi," she said\nb\t"open\n')
    assert learnt(prepare(path)) == ['"Hi," she said<|endoftext|>', '"open<|endoftext|>']


def test_text_from_windows_gives_the_same_tokens(prepare, write):
    clean, saved = write("a.txt", "one\ntwo\n"), write("b.txt", as_windows_saves("one\ntwo\n"))
    assert prepare(clean).source.fingerprint == prepare(saved).source.fingerprint


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 52428800\n"
PAGE = "<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body>Please sign in.</body></html>\n"
COLUMNS = {"prompt": {"0": "a", "1": "b"}, "completion": {"0": "c", "1": "d"}}
STRAY_QUOTES = 'prompt\tcompletion\na\tb\n"c\td\ne\tf\ng"\th\n'
BROKEN = {
    **{f"pointer{ending}": (POINTER, "Git LFS") for ending in (".txt", ".json", ".csv", ".parquet", ".jsonl.gz")},
    "annex.txt": ("/annex/objects/SHA256E-s9--00.txt\n", "git-annex"),
    "dvc.txt": ("outs:\n- md5: 00\n  size: 9\n  path: a.txt\n", "dvc pull"),
    "page.txt": (PAGE, "HTML page"),
    "page.csv": (PAGE, "HTML page"),
    "missing.txt": ("404: Not Found", "download that failed"),
    "denied.txt": ('<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "download that failed"),
    "gzip.txt": (gzip.compress(b"text"), "Add .gz"),
    "twice.txt.gz": (gzip.compress(gzip.compress(b"text")), "compressed with gzip"),
    "zip.csv": (b"PK\x03\x04\x14", "zip archive"),
    "paper.txt": ("%PDF-1.4\n1 0 obj\n", "PDF"),
    "rich.txt": ("{\\rtf1\\ansi Hello}", "RTF"),
    "gap.txt": ("text " * 20_000 + "\0" * 100, "zero bytes"),
    "lines.txt": (LINES, "ending .jsonl"),
    "list.md": (json.dumps(ROWS, indent=2), "ending .jsonl"),
    "chat.txt": ('{"messages": [{"role": "user", "content": "Hi"}]}', "ending .jsonl"),
    "table.txt": (table(), "ending .csv"),
    "cut.txt.zst": (zstd.compress(LINES.encode())[:-5], "cut off"),
    "columns.json": (json.dumps(COLUMNS), "object of columns"),
    "lists.json": ('{"prompt": ["a", "b"], "completion": ["c", "d"]}', "object of columns"),
    "index.json": (json.dumps(dict(enumerate(ROWS))), "by their index"),
    "split.json": ('{"columns": ["text"], "index": [0], "data": [["a"]]}', 'orient="records"'),
    "schema.json": (json.dumps({"schema": {}, "data": ROWS}), 'orient="records"'),
    "values.json": ('[["a", "b"]]', 'orient="records"'),
    "wrapped.json": (json.dumps({"text": "What this is", "data": ROWS}), "those in 'data'"),
    "stray.tsv": (STRAY_QUOTES, "line 3: the quotes are ambiguous"),
    "stray.csv": (STRAY_QUOTES.replace("\t", ","), "line 3: the quotes are ambiguous"),
    "headers.csv": ("prompt,completion\na,b\nprompt,response\nc,d\n", "line 3: this is another header"),
    "cut.jsonl": (LINES + '{"prompt": "a", "completion": "b\n' + LINES, "line 4: this is not valid JSON"),
    "open.jsonl": (LINES + '{"prompt": "a"\n' + LINES, "line 4: this is not valid JSON"),
    "python.jsonl": (f"{ROWS[2]}\n", "line 1: this is not valid JSON but a Python dict"),
    "number.jsonl": (LINES + "7\n", "line 4: the row is not a JSON object"),
    "cut.json": (json.dumps(ROWS)[:-1], "the file ends before its list does"),
    "field.json": (json.dumps([*ROWS, {}], indent=1), "line 14 (row 4): the row has no field"),
    "deep.jsonl": (LINES + '{"a":' + "[" * 70 + "]" * 70 + "}", "line 4: the row is nested deeper"),
    "deeper.jsonl": ('{"a":' + "[" * 100_000, "line 1: the row is nested deeper"),
    "utf16.jsonl": (LINES.encode("utf-16"), "not UTF-8"),
    "utf16.txt": ("text".encode("utf-16-le"), "not UTF-8"),
    "ansi.csv": (table().encode("cp1252"), "line 2: this is not UTF-8"),
    "ragged.csv": (table(after=[["a", "b", "c"]]), "line 6: the row has 3 cells where the table has 2"),
    "quote.csv": (table() + 'a,"b\nc,d\n', "line 6: a quote is out of place"),
    "twice.csv": ("text,Text\na,b\n", "2 columns are named 'text'"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "Cannot read"),
    "false.jsonl.zst": (LINES, "Cannot read"),
    "false.parquet": (LINES, "Cannot read"),
    "sheet.xlsx": ("PK", "no known format"),
    "empty.jsonl": ("\n", "no rows"),
    "header.csv": ("text\n", "no rows"),
    "blank.txt": (" \n", "nothing to supervise"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause_and_place(name, refusal, write):
    content, expected = BROKEN[name]
    message = refusal(write(name, content))
    assert name in message
    assert expected in message


@pytest.mark.parametrize(("name", "start"), [("huge.jsonl", '\n{"text": "'), ("huge.csv", "text\n")])
def test_a_row_past_the_size_limit_is_refused(name, start, refusal, write):
    assert "line 2: the row is over the limit" in refusal(write(name, start + "x" * (MAX_ROW_CHARACTERS + 1)))


def test_folders_and_globs_are_read_in_order_of_name(prepare, refusal, write, learnt):
    write("set [1]/b/c.json", json.dumps(ROWS[1:]))
    write("set [1]/a.jsonl", ROWS[:1])
    for other in ("README.md", "plot.png", ".hidden/d.jsonl"):
        write(f"set [1]/{other}", "no data")

    for path in ("set [1]", "set*/**/*.json*", "set*"):
        assert learnt(prepare(path)) == LEARNT
    assert any("ignored: 2" in note for note in prepare("set [1]").notes)
    assert "No file or folder matches absent/*.csv" in refusal("absent/*.csv")
    write("set [1]/c.txt", "plain text")
    assert "separate entries" in refusal("set [1]")


def test_parquet_does_not_fill_tool_calls_with_each_others_keys(prepare, write, chatting):
    def row(arguments):
        calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Hi"}, calling]}

    rows, tokenizer = [row({"a": 1}), row({"b": "x"})], chatting("thinking")
    from_parquet = prepare(write("calls.parquet", parquet(rows)), tokenizer)
    assert from_parquet.source.fingerprint == prepare(rows, tokenizer).source.fingerprint


def test_rows_may_come_from_python(prepare, refusal, learnt):
    assert learnt(prepare("given", rows={"given": iter(ROWS)})) == LEARNT
    assert "given, row 4: the row is not a mapping" in refusal("given", rows={"given": [*ROWS, "text"]})


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(module.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return module


def test_hf_entries_take_a_subset_and_a_split(datasets, prepare, refusal, write, learnt):
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    configs = [{"config_name": "main", "data_files": splits}, {"config_name": "other", "data_files": "test.jsonl"}]
    write("set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    write("set/train.jsonl", ROWS[:2])
    write("set/test.jsonl", ROWS[2:])
    main = {"path": "hf:set", "subset": "main"}

    data = prepare(main, eval_data=main)
    assert learnt(data) == LEARNT[:2]
    assert len(data.evaluation["set_main"]) == 1
    assert learnt(prepare({**main, "split": "test"})) == LEARNT[2:]
    assert "Cannot load hf:set" in refusal({**main, "subset": "absent"})
    assert "only for hf:" in refusal({"path": "set/train.jsonl", "split": "train"})


def test_a_dataset_gives_the_names_of_its_classes(datasets, prepare):
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    rows.save_to_disk("saved")
    for data in (prepare("given", rows={"given": rows}, task="classify"), prepare("hf:saved", task="classify")):
        assert (data.label_names, data.counts.reasons) == (("bad", "good"), {"no label": 1})


def test_a_table_saved_as_txt_is_not_taken_for_prose(prepare, refusal, write):
    assert ".tsv" in refusal(write("sheet.txt", "Prompt\tCompletion\r\na\tb\r\n"))
    assert ".tsv" in refusal(write("own.txt", "q\ta\r\nx\ty\r\n"), prompt_field="q", completion_field="a")
    assert prepare(write("prose.txt", "Question\t\nA tab\tin prose.")).counts.rows == 1
    remarks = prepare(write("bare.txt", "a\tb\n"), prompt_field="1", completion_field="2").counts.remarks
    assert remarks == {"files read whole as plain text, on which the field keys have no effect": 1}


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ('{"version": 1, "data": [{"text": "a"}]}', "those in 'data'"),
        ('[{"role": "user", "content": "a"}]\n', "give each chat one row"),
    ],
)
def test_rows_at_the_wrong_depth_get_a_remedy(content, remedy, refusal, write):
    assert remedy in refusal(write("rows.json", content))


def test_the_files_of_a_folder_are_named(prepare, write):
    for name in ("a", "b"):
        write(f"set/{name}.jsonl", [{"text": name}])
    assert "set: 2 files: set/a.jsonl, set/b.jsonl" in prepare("set").notes


@pytest.mark.parametrize(
    ("title", "again"),
    [
        ("", "\ufeffprompt,completion\nc,d"),
        ("", '\ufeff"Prompt"," COMPLETION"\nc,d'),
        ("", "completion,prompt\nd,c"),
        ("sep=,\n", "sep=,\nprompt,completion\nc,d"),
        ("March\n\n", "April\n\nprompt,completion\nc,d"),
        ("Export,March\n", "Export,April\nprompt,completion\nc,d"),
        ("March\n", "prompt,completion\nc,d"),
    ],
)
def test_the_header_of_a_joined_export_is_not_a_row(title, again, prepare, write, learnt):
    data = prepare(write("joined.csv", f"{title}prompt,completion\na,b\n{again}\n"))
    assert learnt(data) == ["b<|endoftext|>", "d<|endoftext|>"]
    assert data.counts.remarks["rows that repeat the header, ignored"] == 1


@pytest.mark.parametrize(
    ("name", "content", "replies"),
    [
        ("code.tsv", 'prompt\tcompletion\na\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ("prose.csv", 'prompt,completion\na,"Dear Ann\nwell, then"\n', ["Dear Ann\nwell, then"]),
        ("speech.tsv", 'prompt\tcompletion\na\t"Hi"\nb\tsay "no" now\n', ['"Hi"', 'say "no" now']),
        ("typed.csv", 'prompt, completion\na, b\nc,"d, e"\n', ["b", "d, e"]),
        ("words.csv", "prompt,completion\ninput,output\nprompt,late\n", ["output", "late"]),
    ],
)
def test_sound_tables_keep_their_cells(name, content, replies, prepare, write, learnt):
    assert learnt(prepare(write(name, content))) == [f"{reply}<|endoftext|>" for reply in replies]


def test_the_limit_of_the_csv_module_is_left_as_it_was(prepare, write):
    before = csv.field_size_limit()
    assert prepare(write("long.csv", "text\n" + "x" * (before + 1))).counts.tokens > before
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    "text",
    [
        PAGE + "\nThis page has a title and a body.",
        PAGE * 2,
        "A pointer reads:\n" + POINTER,
        '{"text": "a"}\nis how a row looks, as the rest of this page explains.',
        "Text, my friend\nis good, at times",
        "| question | answer |\n|---|---|\n| a | b |\n",
        "[1] A note.\n",
    ],
)
def test_honest_text_is_learnt_whatever_it_quotes(text, prepare, write):
    assert prepare(write("honest.md", text)).counts.tokens == len(text) + 1


def test_field_names_between_the_commas_of_prose_are_not_a_header(prepare, write):
    assert prepare(write("one.tsv", "text\nOne.\nIt has a name, input, output, and more.\nTwo.\n")).counts.rows == 3


def test_the_separator_of_a_table_without_a_header_is_found(prepare, write):
    prose = '"One, two,\nthree, four";a\nFive, six;b\nSeven;a\n'
    for content in (prose, "0,5;a\n1,5;b\n2,5;a\n"):
        data = prepare(write("bare.csv", content), task="classify", text_field=1, label_field=2)
        assert (data.counts.rows, data.label_names) == (3, ("a", "b"))
