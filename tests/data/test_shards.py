"""Token shards give the examples that their documents would give as text, or a refusal with the place."""

import gzip
import io
import random
from pathlib import Path

import numpy as np
import pytest

from onward.data.cache import cache_folder
from onward.engine.examples import count_targets
from support import shards
from support.shards import END, documents_of, write_llm_c, write_megatron, write_nanogpt

TEXTS = ["".join(random.Random(number).choices("abcdefg ", k=3 + number * 7 % 60)) + "." for number in range(40)]
DOCUMENTS = documents_of(TEXTS)
WRITERS = [write_nanogpt, write_llm_c, shards.write_wide_llm_c, write_megatron, shards.write_wide_megatron]


def examples_of(source):
    return [(one.input_ids.tolist(), one.labels.tolist(), one.segment_lengths) for one in source]


def rows_of(texts):
    return [{"text": text} for text in texts]


@pytest.mark.parametrize("writer", WRITERS)
def test_shards_give_the_examples_of_their_text_and_are_not_copied(writer, prepare):
    Path("shards").mkdir()
    for number in range(4):
        writer(f"shards/part_{number}.bin", DOCUMENTS[10 * number : 10 * number + 10])
    data = prepare("shards", max_length=16)
    assert [path.stat().st_size for path in cache_folder().glob("*/tokens.bin")] == [0]
    text = prepare(rows_of(TEXTS), max_length=16)
    assert examples_of(data.source) == examples_of(text.source)
    assert data.counts == text.counts
    assert not any("ignored" in note for note in data.notes)


@pytest.mark.parametrize("name", ["corpus.v1", "corpus.v1.idx", "corpus.v1.bin", "corpus*", "*.bin"])
def test_megatrons_shard_is_named_by_either_file_or_their_prefix(name, prepare):
    write_megatron("corpus.v1.bin", [[1, 2, 3], [4, 5], [6, 7, 8, 9]])
    assert examples_of(prepare(name, None).source) == [
        ([*range(1, 10)], [-100, 2, 3, -100, 5, -100, 7, 8, 9], (3, 2, 4))
    ]


def test_a_begin_token_starts_a_document(prepare, subwords):
    write_llm_c("llama.bin", [[0, 20, 21], [0, 22, 23, 24, 1], [0, 25]])
    assert prepare("llama.bin", subwords()).source[0].segment_lengths == (3, 5, 2)


def test_every_example_has_a_target_among_end_tokens(prepare):
    data = prepare(write_nanogpt("padded.bin", [[END, 1, 2, *[END] * 20, 3, END, 4]]), max_length=4)
    targets = list(map(count_targets, data.source))
    assert min(targets) > 0 and sum(targets) == data.counts.supervised_tokens


def test_a_folder_with_splits_serves_as_both_and_held_out_documents_are_not_trained_on(prepare, write):
    Path("web").mkdir()
    write_llm_c("web/web_train_000001.bin", DOCUMENTS)
    shards.write_wide_llm_c("web/web_val_000000.bin", DOCUMENTS[5:8])
    data = prepare("web", eval_data="web", max_length=16)
    text = prepare(rows_of(TEXTS), eval_data=write("held.jsonl", rows_of(TEXTS[5:8])), max_length=16)
    assert data.counts.skipped == 3
    assert examples_of(data.source) == examples_of(text.source)


def test_shards_beside_their_text_are_named_and_left_out(prepare, write, capsys):
    write("book/input.txt", "some text")
    write_nanogpt("book/train.bin", DOCUMENTS)
    assert prepare("book").counts.tokens == 10
    assert "ignoring what may be token shards: book/train.bin" in capsys.readouterr().err


def test_max_samples_limits_the_examples(prepare):
    assert len(prepare(write_nanogpt("a.bin", DOCUMENTS), max_length=16, max_samples=3).source) == 3


def test_a_copy_is_the_same_data_and_other_tokens_are_not(prepare, monkeypatch):
    first = prepare(write_megatron("a.bin", DOCUMENTS))
    monkeypatch.setenv("ONWARD_CACHE", "another machine")
    copy, other = prepare(write_megatron("b.bin", DOCUMENTS)), prepare(write_megatron("c.bin", DOCUMENTS[::-1]))
    assert (copy.fingerprints, copy.source.fingerprint) == (first.fingerprints, first.source.fingerprint)
    assert other.fingerprints != first.fingerprints and other.source.fingerprint != first.source.fingerprint


def with_bytes(place, new):
    return lambda content: content[:place] + new + content[place + len(new) :]


def as_npy(content):
    np.save(file := io.BytesIO(), np.frombuffer(content, "<u2"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("writer", "name", "change", "message"),
    [
        (write_llm_c, "a.bin", with_bytes(0, b"\x01"), "a.bin, byte 0: its header has the magic number"),
        (write_llm_c, "a.bin", with_bytes(4, b"\x02"), "a.bin, byte 4: llm.c's header has the version 2"),
        (write_llm_c, "a.bin", lambda content: content[:2000], "a.bin is cut off: it ends at byte 2,000"),
        (write_llm_c, "a.bin", lambda content: content[:6], "a.bin is cut off: it ends at byte 6"),
        (write_llm_c, "a.bin", lambda content: content * 2, "a.bin is too long"),
        (write_llm_c, "a.bin", with_bytes(1224, b"\xff\xff"), "a.bin, token 100 (byte 1,224): the token id 65535"),
        (write_megatron, "a.idx", with_bytes(0, b"TNT"), "a.idx, byte 0: this is not Megatron's index"),
        (write_megatron, "a.idx", with_bytes(9, b"\x02"), "a.idx, byte 9: it has the version 2"),
        (write_megatron, "a.idx", with_bytes(17, b"\x07"), "a.idx, byte 17: its dtype 7"),
        (write_megatron, "a.idx", with_bytes(25, b"\x7f"), "a.idx is cut off"),
        (write_megatron, "a.idx", lambda content: content[:20], "a.idx is cut off: it ends at byte 20"),
        (write_megatron, "a.idx", with_bytes(34 + 4 * 3, b"\x01"), "a.idx, sequence 4: it does not start"),
        (write_megatron, "a.idx", with_bytes(34 + 12 * 40 + 16, b"\x63"), "a.idx, document 2: its first sequence"),
        (write_megatron, "a.bin", lambda content: content[:-2], "and the last sequence of a.idx ends at"),
        (shards.write_wide_megatron, "a.bin", with_bytes(8, b"\xff" * 4), "token 2 (byte 8): the token id -1"),
        (write_nanogpt, "a.bin", lambda content: content[:-1], "a.bin is cut off within a token"),
        (write_nanogpt, "a.bin", lambda content: b"", "a.bin holds no tokens"),
        (write_nanogpt, "a.bin", lambda content: bytes(len(content)), "it is zeros"),
        (write_nanogpt, "a.bin", lambda content: shards.joined(DOCUMENTS, "<u4"), "tokens of 32 bits or more"),
        (write_nanogpt, "a.bin", lambda content: " ".join(TEXTS).encode(), "it is text"),
        (write_nanogpt, "a.bin", gzip.compress, "it is compressed with gzip"),
        (write_nanogpt, "a.bin", as_npy, "it is a NumPy file"),
    ],
)
def test_a_broken_shard_is_refused_with_the_place(writer, name, change, message, refusal):
    writer("a.bin", DOCUMENTS)
    Path(name).write_bytes(change(Path(name).read_bytes()))
    assert message in refusal("a.bin")


@pytest.mark.parametrize(("name", "message"), [("b.idx", "b.bin, which is missing"), ("b.bin.zst", "Unpack it")])
def test_a_folder_with_a_shard_that_cannot_be_read_is_refused(name, message, write, refusal):
    write(f"shards/{name}", b"anything")
    write_megatron("shards/a.bin", DOCUMENTS)
    assert message in refusal("shards")


@pytest.mark.parametrize("task", ["classify", "dpo"])
def test_a_task_that_needs_rows_refuses_shards(task, refusal):
    assert "this job needs rows" in refusal(write_nanogpt("a.bin", DOCUMENTS), task=task)


def test_signs_of_another_tokenizer_are_told(prepare, capsys):
    prepare(write_nanogpt("a.bin", [[1, 2, 3, 4]]))
    assert "end token is nowhere in a.bin" in capsys.readouterr().err
    prepare("a.bin", None, vocab_size=100_000)
    assert "cannot hold a vocabulary of 100,000" in capsys.readouterr().err
