"""A folder gives its data and nothing else."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from onward.data.origins import find_origins
from onward.errors import InputError
from onward.settings.values import DataEntry

RUN = json.dumps({"format_version": 1, "status": "stopped"})


@pytest.fixture
def fill(write):
    def fill(*names):
        for name in names:
            write(f"set/{name}", [{"text": name}] if name.endswith(".jsonl") else f"About {name}")

    return fill


def found(path="set", *, held_out=False, output_dir=None):
    origins, _ = find_origins(DataEntry(path=path), {}, held_out=held_out, output_dir=output_dir)
    return [origin.name.removeprefix("set/") for origin in origins]


@pytest.mark.parametrize("path", ["set", "set/*", "set/**/*"])
def test_what_lies_beside_the_data_is_ignored(path, fill, write):
    documents = ["a.txt", "history.txt", "poetic license.md", "requirements.md", "tests/test_a.txt"]
    fill(*documents, "README_zh-CN.md", "Read Me.txt", "LIESMICH.txt", "LICENSE-MIT.txt", "licence.fr.md")
    fill("CHANGELOG.md", "HISTORY.md", "requirements.txt", "DATASET_CARD.md", "dataset_info.json", "state.json")
    fill("__MACOSX/a.txt", "env/pyvenv.cfg", "env/lib/top_level.txt", "words/vocab.txt", "words/tokenizer.json")
    fill("base/config.json", "base/model.safetensors", "base/USE_POLICY.md", "runs/old/log.json", "out/samples.txt")
    fill("cache/tokens/k/manifest.json", "cache/tokens/k/tokens.bin", "cache/tokens/k/ends.bin")
    write("set/runs/old/run.json", RUN)
    write("set/about the set.md", "---\npretty_name: Set\n---\nWords.")
    assert found(path, output_dir=Path("set/out")) == documents


def test_a_file_that_is_named_is_read_whatever_its_name(fill):
    fill("README.md", "a[1].txt", "a1.txt", "b [old]/c.txt")
    fill("run/trainer_state.json", "run/samples.jsonl")
    assert found("set/*/samples.jsonl") == ["run/samples.jsonl"]
    assert found("set/README.md") == ["README.md"]
    assert found("set/a[1].txt") == ["a[1].txt"]
    assert found("set/b [old]/*.txt") == ["b [old]/c.txt"]


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("data/train_sft-00-of-01.jsonl", "data/validation-00-of-01.jsonl", "data/test_gen-00-of-01.jsonl"),
        ("train/unit_test.jsonl", "val/a.jsonl", "test/a.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
    ],
)
def test_a_held_out_split_is_not_trained_on(training, validation, test, fill, capsys):
    fill(training, test)
    assert (found(), found(held_out=True)) == ([training], [test])
    assert f"data leaves out set/{test}" in capsys.readouterr().err
    fill(validation)
    assert (found("set/**/*.*"), found(held_out=True)) == ([training], [validation])
    assert found(f"set/{test}") == [test]


def test_without_a_train_file_only_a_plain_name_marks_a_split(fill):
    fill("all.jsonl", "all_test.jsonl", "test.jsonl", "unit_test_writing.jsonl", "latest.jsonl")
    assert found() == ["all.jsonl", "latest.jsonl", "unit_test_writing.jsonl"]
    fill("text/corpus.txt", "text/valid.txt", "text/testing.md", "text/the test match.txt")
    assert found("set/text") == ["text/corpus.txt", "text/testing.md", "text/the test match.txt"]


def test_the_same_data_is_read_once(write, capsys):
    rows = [{"text": "one, two"}, {"text": "three"}]
    write("set/a.jsonl", rows)
    write("set/a (1).jsonl.gz", gzip.compress(b'{"text": "other"}'))
    write("set/a.jsonl.gz", gzip.compress(Path("set/a.jsonl").read_bytes()))
    write("set/csv/a.csv", 'text\nthree\n"one, two"\n')
    write("set/a.tsv", "text\nof its own\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "set/a.parquet")
    Path("set/latest.jsonl").symlink_to("a.jsonl")
    Path("set/loop").symlink_to(".")
    assert found() == ["a (1).jsonl.gz", "a.jsonl", "a.tsv"]
    assert "ignoring 4 files" in capsys.readouterr().err
    write("set/a.json", json.dumps(rows * 2))
    with pytest.raises(InputError, match="another number of rows"):
        found()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("more.jsonl.xz", "looks like a part of the data"),
        ("part-2.xlsx", "looks like a part of the data"),
        ("more.jsonl.dvc", "dvc pull"),
        (".more.jsonl.icloud", "iCloud"),
    ],
)
def test_data_that_cannot_be_read_is_not_left_out(name, cause, fill, refusal):
    fill("part-1.jsonl", name)
    assert cause in refusal("set")


def test_a_link_to_data_that_was_never_fetched_is_refused(fill, refusal):
    fill("a.txt")
    Path("set/b.txt").symlink_to("../.git/annex/objects/b.txt")
    assert "git annex get" in refusal("set")


def test_other_formats_are_named(fill, capsys):
    fill("a.jsonl", "a.xlsx", "more.xlsx")
    assert found() == ["a.jsonl"]
    assert "in a format that is not read: set/more.xlsx." in capsys.readouterr().err
