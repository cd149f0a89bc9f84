from pathlib import Path

import pytest


def numbered(start, count):
    return [{"input_ids": [0] * (1 + number % 3) + [number]} for number in range(start, start + count)]


def numbers(source):
    assert source.lengths.tolist() == [len(example.input_ids) for example in source]
    return [int(example.input_ids[-1]) for example in source]


def test_entries_become_named_parts_in_order(prepare, write):
    paths = write("a/my set.jsonl", numbered(0, 3)), write("b/my set.jsonl", numbered(3, 2))
    held_out = write("c/my set.jsonl", numbered(5, 3)), write("d/my set.jsonl", numbered(8, 2))
    entries = ({"path": paths[0], "weight": 3}, {"path": paths[1], "weight": 1}, {"path": "a/*", "weight": 2})
    data = prepare(entries, eval_data=({"path": held_out[0], "name": "dev"}, held_out[1]))
    assert [(part.name, part.weight) for part in data.train] == [("my_set", 3), ("my_set_2", 1), ("a", 2)]
    assert numbers(data.source) == [0, 1, 2, 3, 4, 0, 1, 2]
    assert {name: numbers(source) for name, source in data.evaluation.items()} == {"dev": [5, 6, 7], "my_set": [8, 9]}
    assert data.counts.rows == 8


def test_an_entry_may_have_fields_of_its_own(prepare, write, learnt):
    entries = (write("a.jsonl", [{"q": "1", "a": "2"}]), {"path": write("b.jsonl", [{"b": "34"}]), "text_field": "b"})
    assert learnt(prepare(entries, prompt_field="q", completion_field="a")) == ["2<|endoftext|>", "4<|endoftext|>"]


@pytest.mark.parametrize(("fraction", "held_out"), [(0.001, 1), (0.25, 5), (0.999, 19)])
def test_the_held_out_share_is_apart_from_training(fraction, held_out, prepare):
    data = prepare(numbered(0, 20), eval_fraction=fraction)
    assert len(data.evaluation["rows"]) == held_out
    assert sorted(numbers(data.source) + numbers(data.evaluation["rows"])) == list(range(20))


def test_the_seed_alone_chooses_the_held_out_share(prepare, write):
    paths = [write(name, numbered(0, 50)) for name in ("a.jsonl", "b.jsonl")]
    first, moved, reseeded = (prepare(p, eval_fraction=0.2, seed=s) for p, s in zip(paths * 2, (1, 1, 2), strict=False))
    assert numbers(first.source) == numbers(moved.source) != numbers(reseeded.source)
    assert first.source.fingerprint == moved.source.fingerprint != reseeded.source.fingerprint


def test_max_samples_is_shared_between_entries(prepare, write):
    entries = write("a.jsonl", numbered(0, 2)), write("b.jsonl", numbered(10, 10))
    held_out = write("c.jsonl", numbered(30, 2)), write("d.jsonl", numbered(40, 10))
    data = prepare(entries, max_samples=6, eval_data=held_out, eval_max_samples=3)
    assert numbers(data.source) == [0, 1, 10, 11, 12, 13]
    assert [len(source) for source in data.evaluation.values()] == [2, 3]
    assert "b: max_samples leaves the rest out" in data.notes


def test_max_samples_limits_the_examples_of_a_text_file(prepare, write):
    counts = prepare(write("a.txt", "x" * 100), max_length=10, max_samples=3).counts
    assert (counts.examples, counts.tokens, counts.supervised_tokens) == (3, 30, 27)


def test_fingerprints_follow_content_and_not_paths(prepare, write, chatting):
    for name, start in (("c.jsonl", 5), ("d.jsonl", 5), ("e.jsonl", 6)):
        write(name, numbered(start, 2))
    first = prepare(write("a.jsonl", numbered(0, 2)), chatting(), eval_data="c.jsonl", chat_template="x").fingerprints
    moved = prepare(write("b.jsonl", numbered(0, 2)), chatting(), eval_data="d.jsonl", chat_template="y").fingerprints
    changed = prepare(numbered(1, 2), chatting("words"), eval_data="e.jsonl", chat_template="x").fingerprints
    assert first == moved
    assert [key for key in first if first[key] != changed[key]] == ["data", "eval_data", "chat_template"]
    assert list(prepare("a.jsonl").fingerprints) == ["data"]


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        ("a.txt", {"batch_tokens": 1500}, "not a multiple of max_length"),
        ("a.txt", {"eval_fraction": 0.5}, "none to train on"),
        ("a.txt", {"max_length": 2}, "too short"),
        ("a.txt", {"task": "classify"}, "no labels"),
        (({"path": "a.txt", "weight": 2}, "ids.jsonl"), {}, "ids.jsonl has none"),
        (({"path": "a.txt", "name": "x"}, {"path": "ids.jsonl", "name": "x"}), {}, "Two entries are named x"),
        ("a.txt", {"eval_data": {"path": "a.txt", "weight": 2}}, "has a weight"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(data, keys, cause, refusal, write):
    write("ids.jsonl", numbered(0, 2))
    write("a.txt", "some text")
    assert cause in refusal(data, **keys)


def test_the_system_prompt_is_text_or_a_file_and_counts_by_content(prepare, refusal, write, chatting, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    rows, tokenizer = [{"prompt": "Hi", "completion": "Hello"}], chatting()
    write("rules.txt", "Be brief.\n")
    typed, read, other = (prepare(rows, tokenizer, system_prompt=one) for one in ("Be brief.", "~/rules.txt", "Rhyme."))
    assert read.system_prompt == "Be brief." and Path.cwd() / "rules.txt" in read.files
    assert typed.fingerprints == read.fingerprints != other.fingerprints
    assert "Be brief." in tokenizer.decode(read.source[0].input_ids)
    assert "Rhyme." in tokenizer.decode(other.source[0].input_ids)
    assert prepare(rows, tokenizer, system_prompt="Answer from notes.md").system_prompt == "Answer from notes.md"
    assert "there is no file prompts/rules.md" in refusal(rows, tokenizer, system_prompt="prompts/rules.md")


def test_a_setting_that_no_entry_uses_is_named(prepare):
    rows = [{"prompt": "Hi", "completion": "Hello"}]
    spaced, idle = prepare(rows, prompt_separator=" "), prepare([{"text": "Hello"}], prompt_separator=" ")
    assert (spaced.forms, idle.forms) == (("prompt",), ("text",))
    assert spaced.source.fingerprint != prepare(rows).source.fingerprint
    assert not any("no effect" in note for note in spaced.notes)
    assert any(note.startswith("prompt_separator has no effect") for note in idle.notes)
