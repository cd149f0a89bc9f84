"""What the model decides about the examples: the order of its classes, pairs of texts, and the default max_length."""

import json
import string
from pathlib import Path

import pytest
from transformers import BertTokenizer

from onward.data.tokenizer import byte_tokenizer
from onward.errors import InputError
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny

MOODS = ("glad", "cross", "calm")
UNNAMED = ("LABEL_0", "LABEL_1", "LABEL_2")


def labelled(labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


def classes(data):
    return [int(example.labels[0]) for example in data.source]


def letters(**options):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    return BertTokenizer({word: number for number, word in enumerate(words)}, **options)


@pytest.fixture
def load(write):
    """The inputs of a job on a model that has only a config and a tokenizer."""

    def load(rows, config, tokenizer=None, labels=(), **keys):
        config.save_pretrained("model")
        (tokenizer or byte_tokenizer()).save_pretrained("model")
        data = write("rows.jsonl", rows) if isinstance(rows, list) else rows
        return load_inputs(load_settings(overrides={"model": "model", "data": data, **keys}), labels=labels)

    return load


@pytest.mark.parametrize(
    ("head", "labels", "names", "numbers", "new_head"),
    [
        (MOODS, ["calm", "cross", "glad"], MOODS, [2, 1, 0], False),
        (MOODS, ["CALM", "Glad"], MOODS, [2, 0], False),
        (MOODS, [2, 0, 1], MOODS, [2, 0, 1], False),
        (UNNAMED, [2, 0, 1], ("0", "1", "2"), [2, 0, 1], False),
        (UNNAMED, ["c", "a", "b"], ("a", "b", "c"), [2, 0, 1], True),
        (MOODS, ["c", "a", "b"], ("a", "b", "c"), [2, 0, 1], True),
        (MOODS, [3, 1, 2], ("1", "2", "3"), [2, 0, 1], True),
        (MOODS, [1, 0], ("0", "1"), [1, 0], False),
    ],
)
def test_a_trained_head_keeps_its_order_or_is_said_to_be_new(head, labels, names, numbers, new_head, load):
    config = tiny.tiny_config("bert", id2label=dict(enumerate(head)), architectures=["BertForSequenceClassification"])
    inputs = load(labelled(labels), config, task="classify")
    assert tuple(inputs.model_spec.config.id2label.values()) == inputs.data.label_names == names
    assert (classes(inputs.data), inputs.model_spec.new_head) == (numbers, new_head)
    assert any("the head is new" in note for note in inputs.data.notes) == (new_head or len(names) != len(head))


@pytest.mark.parametrize(
    ("stored", "labels", "names", "numbers"),
    [
        (["Yes", "no", "yes"], ["yes", "Yes", "no"], ("Yes", "no", "yes"), [0, 0, 1]),
        (["-1", "0", "1"], [1, -1, 0], ("-1", "0", "1"), [2, 1]),
        (["0.25", "0.3"], [0.3, 0.25], ("0.25", "0.3"), [1, 0]),
        (["b", "a"], ["a", "b", "c"], ("a", "b", "c"), [0, 1, 2]),
    ],
)
def test_a_stored_order_wins_unless_it_lacks_a_label(stored, labels, names, numbers, load):
    data = load(labelled(labels), tiny.tiny_config("bert"), labels=stored, task="classify").data
    assert (data.label_names, classes(data)) == (names, numbers)


def test_a_class_label_keeps_its_order_and_the_classes_that_no_row_has(prepare):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list(MOODS)))
    datasets.Dataset.from_list(labelled([2, -1, 0]), features=features).to_parquet("rows.parquet")
    data = prepare("rows.parquet", task="classify")
    assert (data.label_names, classes(data), data.counts.skipped) == (MOODS, [2, 0], 1)


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        (["Very good", "bad", "very  good", "BAD", "very good", "bad", "very good"], ("bad", "very good"), None),
        ([1, -1, 0, 1], ("0", "1"), [1, 0, 1]),
        ([1, -1, 1], ("-1", "1"), [1, 0, 1]),
        ([4.5, 5, 1, 4.5], ("1", "4.5", "5"), [1, 2, 0, 1]),
        (["food, drink", "travel", "yes", "yes, but"], ("food, drink", "travel", "yes", "yes, but"), [0, 1, 2, 3]),
    ],
)
def test_honest_labels_are_classes(labels, names, numbers, prepare):
    data = prepare(labelled(labels), task="classify")
    assert (data.label_names, classes(data)) == (names, numbers or [1, 0, 1, 0, 1, 0, 1])
    assert data.counts.examples + data.counts.skipped == len(labels)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0.2, 3.8, 1, 0.2] * 9, "scores"),
        (["0,25", "3,75"], "scores"),
        ([100 + 37 * (number % 30) for number in range(50)], "scores"),
        ([["a"], ["a", "b"]], "list"),
        (["['a', 'b']", "['a']"], "list"),
        (["[0, 1, 0]", "[1, 0, 0]"], "list"),
        (["a", "b", "a|b"], "several classes"),
        (["a, b", "b, c", "c, a"], "several classes"),
        ([f"id-{number}" for number in range(12)], "ids"),
        ([f"this one is about the number {number}" for number in range(5)], "free text"),
        ([-1, -1], "the same label"),
    ],
    ids=str,
)
def test_labels_that_are_not_one_class_a_row_are_refused(labels, cause, refusal):
    assert cause in refusal(labelled(labels), task="classify")


@pytest.mark.parametrize("fields", [("premise", "hypothesis"), ("text", "text_pair"), ("sentence1", "sentence2")])
@pytest.mark.parametrize("side", ["right", "left"])
def test_two_texts_are_the_tokenizers_pair(fields, side, prepare):
    pairs, tokenizer = [("a b", "c"), ("a b c d e f g", "h i j"), ("k", "l m n o p q r")], letters(truncation_side=side)
    rows = [{**dict(zip(fields, pair, strict=True)), "label": number} for number, pair in enumerate(pairs)]
    data = prepare(rows, tokenizer, task="classify", max_length=9)
    assert json.loads(tokenizer.backend_tokenizer.to_str())["truncation"] is None
    for example, pair in zip(data.source, pairs, strict=True):
        expected = tokenizer(*pair, truncation=True, max_length=9)
        assert example.input_ids.tolist() == expected["input_ids"]
        assert example.token_type_ids.tolist() == expected["token_type_ids"]
    assert (data.forms, data.counts.truncated) == (("pair",), 2)


def test_a_pair_without_its_second_text_is_a_single_text(prepare):
    rows = [{"premise": "a", "hypothesis": second, "label": label} for second, label in (("", "x"), ("b", "y"))]
    examples = prepare(rows, letters(), task="classify").source
    assert [one.input_ids.tolist() for one in examples] == [letters()("a").input_ids, letters()("a", "b").input_ids]


def test_without_a_separator_two_texts_are_joined_by_a_newline(prepare):
    data = prepare([{"premise": "a", "hypothesis": "b", "label": label} for label in "xy"], task="classify")
    assert (data.source[0].input_ids.tolist(), data.forms) == (list(b"a\nb"), ("class",))


def test_a_text_that_spells_out_its_special_tokens_gets_no_second(prepare):
    rows = [{"text": "[CLS] a b [SEP]\n", "label": 0}, {"text": "a b", "label": 1}]
    first, second = prepare(rows, letters(), task="classify").source
    assert first.input_ids.tolist() == second.input_ids.tolist() == letters()("a b")["input_ids"]


def test_token_ids_keep_their_token_types_if_the_model_has_them(load):
    row = {"input_ids": [2, 5, 3, 6, 3, 0], "token_type_ids": [0, 0, 0, 1, 1, 0], "attention_mask": [1] * 5 + [0]}
    rows = [{"input_ids": [2, 5, 3], "label": 1}, row | {"label": 0}]
    data = load(rows, tiny.tiny_config("bert"), task="classify").data
    assert (data.source[1].token_type_ids.tolist(), classes(data)) == ([0, 0, 0, 1, 1], [1, 0])
    with pytest.raises(InputError, match="type_vocab_size is 1"):
        load(rows, tiny.tiny_config("bert", type_vocab_size=1), task="classify")


def test_a_classifier_is_cut_where_its_tokenizer_cuts(load):
    rows = [{"text": "a " * 30, "label": 0}, {"text": "b", "label": 1}]
    inputs = load(rows, tiny.tiny_config("bert"), letters(model_max_length=12), task="classify")
    assert inputs.settings.max_length == inputs.longest_example == 12


def reply_of(length):
    """A row of that many tokens."""
    return {"prompt": "p", "completion": "r" * (length - 3)}


@pytest.mark.parametrize(("longest", "expected"), [(100, 2048), (3000, 3000), (5000, 4096)])
@pytest.mark.parametrize("held_out", [False, True])
def test_the_default_max_length_grows_to_the_longest_row(longest, expected, held_out, load, write):
    config = tiny.tiny_config(max_position_embeddings=4096)
    keys = {"eval_data": write("dev.jsonl", [reply_of(longest if held_out else 9)])}
    data = write("a.jsonl", [reply_of(10 if held_out else longest)]), write("b.txt", "word " * 2000)
    inputs = load(data, config, **keys)
    assert len([*Path("cache").rglob("manifest.json")]) == 3
    assert (inputs.settings.max_length, inputs.longest_example) == (expected, expected)
    assert any(note.startswith("max_length is") for note in inputs.data.notes) == (expected != 2048)
    explicit = load(data, config, max_length=expected, **keys).data
    assert explicit.source.fingerprint == inputs.data.source.fingerprint
    assert explicit.evaluation["dev"].fingerprint == inputs.data.evaluation["dev"].fingerprint


def test_a_grown_max_length_still_divides_batch_tokens(load, write):
    config, text = tiny.tiny_config(max_position_embeddings=8192), write("a.txt", "word " * 2000)
    held_out = write("dev.jsonl", [reply_of(3000)])
    assert load(text, config, eval_data=held_out, batch_tokens=8192).settings.max_length == 4096
    with pytest.raises(InputError, match="3,000 tokens"):
        load(text, config, eval_data=held_out, batch_tokens=2048)


def test_an_aspect_is_not_left_out_of_a_classifiers_text_unasked(prepare):
    rows = [{"text": "Fine food, rude staff", "aspect": name, "label": name == "food"} for name in ("food", "staff")]
    with pytest.raises(InputError, match="text_field to text,aspect"):
        prepare(rows, task="classify")
    first, second = prepare(rows, task="classify", text_field="text,aspect").source
    assert first.input_ids.tolist() != second.input_ids.tolist()
