import random

import pytest

from onward.data import encoder
from onward.engine.examples import IGNORED, count_targets

END = 256


@pytest.mark.parametrize(
    ("row", "keys", "prompt"),
    [
        ({"prompt": "Hi", "completion": "Yo"}, {}, b"Hi\n"),
        ({"prompt": "", "instruction": "Hi", "completion": "Yo"}, {}, b"Hi\n"),
        ({"prompt": "Hi", "completion": "Yo"}, {"prompt_separator": ""}, b"Hi"),
        ({"prompt": "Hi ", "completion": "Yo"}, {"prompt_separator": "=> "}, b"Hi => "),
        ({"question": "Hi", "context": "you", "answer": "Yo"}, {}, b"you\n\nHi\n"),
        ({"question": "Hi", "passages": ["a", "b"], "answer": "Yo"}, {}, b"a\n\nb\n\nHi\n"),
        ({"question": "Hi", "input": "you", "answer": "Yo"}, {}, b"Hi\n\nyou\n"),
        ({"instruction": "Say", "question": "Hi", "answer": "Yo"}, {}, b"Say\n\nHi\n"),
        ({"prompt": "Hi you", "context": "you", "completion": "Yo"}, {}, b"Hi you\n"),
        ({"question": "Hi or Yo", "choices": ["Hi", "Yo"], "answer": "Yo"}, {}, b"Hi or Yo\n"),
        ({"question": "Hi", "context": "you", "answer": "Yo"}, {"prompt_field": "question"}, b"Hi\n"),
        ({"q": "Hi", "c": "you", "answer": "Yo"}, {"prompt_field": "q,c"}, b"Hi\n\nyou\n"),
        ({"prompt": "Hi: ", "completion": "Yo"}, {}, b"Hi: "),
        ({" Question": "Hi", "ANSWER": "Yo", "id": 1}, {}, b"Hi\n"),
        ({"q": "Hi", "a": "Yo", "text": "no"}, {"prompt_field": "q", "completion_field": "a"}, b"Hi\n"),
        ({"q": "Hi", "response": "Yo"}, {"prompt_field": "q"}, b"Hi\n"),
        ({"instruction": "Hi", "input": "you", "output": "Yo", "text": "all of it"}, {}, b"Hi\n\nyou\n"),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, {}, b"Hi\n"),
        ({"instruction": "Hi", "context": "you", "response": "Yo"}, {}, b"Hi\n\nyou\n"),
    ],
)
def test_a_prompt_is_given_and_its_completion_learnt(row, keys, prompt, prepare):
    [example] = prepare([row], **keys).source
    assert example.input_ids.tolist() == [*prompt, *b"Yo", END]
    assert example.labels.tolist() == [IGNORED] * len(prompt) + [*b"Yo", END]
    assert example.segment_lengths == (len(prompt) + 3,)


def test_train_on_all_learns_the_prompt_too(prepare, learnt):
    assert learnt(prepare([{"prompt": "Hi", "completion": 42}], train_on="all")) == ["i\n42<|endoftext|>"]


@pytest.mark.parametrize("completion", ["The weather", "The weather</s>"])
def test_one_start_token_and_one_supervised_end_token_where_pad_is_the_end_token(completion, prepare, subwords):
    tokenizer = subwords()
    [example] = prepare([{"prompt": "What is", "completion": completion}], tokenizer).source
    assert example.input_ids.tolist() == tokenizer.encode("What is\nThe weather</s>")
    assert example.labels[example.labels != IGNORED].tolist() == tokenizer.encode("The weather</s>")[1:]


def test_truncated_rows_and_rows_left_without_a_target_are_counted(prepare, refusal):
    rows = [{"prompt": "p" * size, "completion": "abc"} for size in (2, 5, 7, 30)] + [{"prompt": "p", "completion": ""}]
    data = prepare(rows, max_length=8)
    counts = data.counts
    assert (counts.rows, counts.examples, counts.skipped, counts.truncated) == (5, 2, 3, 1)
    assert (counts.tokens, counts.supervised_tokens) == (7 + 8, 4 + 2)
    assert counts.reasons == {"nothing to supervise within max_length (8 tokens)": 2, "an empty completion": 1}
    assert data.source.lengths.tolist() == [7, 8]
    assert "Raise max_length" in refusal(rows[2:], max_length=8)


def test_token_ids_are_taken_as_they_are_and_need_no_tokenizer(prepare):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 70, 8, 9]},
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]},
        {"input_ids": [5, 6], "labels": [5, -100]},
        {"input_ids": []},
    ]
    data = prepare(rows, None, max_length=4)
    assert [example.input_ids.tolist() for example in data.source] == [[5, 6, 7], [5, 6, 7, 8], [5, 6]]
    assert [example.labels.tolist() for example in data.source] == [[-100, 6, 7], [-100, -100, 70, 8], [-100, 6]]
    assert (data.pretokenized, data.counts.truncated, data.counts.skipped) == (True, 1, 2)


def test_ids_past_16_bits_survive_the_cache(prepare):
    assert prepare([{"input_ids": [1, 70_000]}], vocab_size=70_001).source[0].input_ids.tolist() == [1, 70_000]


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ({"input_ids": [1, 2]}, {"input_ids": [1, 300]}, "the token id 300 is outside"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, -100]}, "the token id -100 is outside"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 10**30]}, "outside any vocabulary"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, -1]}, "the label -1 is outside"),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 of labels"),
        ({"text": "a"}, {"text": "<|pad|>"}, "the token id 257 is outside"),
        ({"text": "a"}, {"text": ["a"]}, "should be text"),
        ({"text": "a"}, {"txt": "a"}, "no field 'text'. The fields are: txt"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(good, bad, cause, refusal):
    message = refusal([good, good, bad, good], vocab_size=257)
    assert message.startswith("rows.jsonl, line 3: ")
    assert cause in message


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"title": "a", "body": "b"}, {}, "no known format. The fields are: title, body"),
        ({"text": "a", "prompt": "b", "completion": "c"}, {}, "ambiguous"),
        ({"prompt": "a", "input": "b", "output": "c"}, {}, "The fields are: prompt, input, output"),
        ({"text": "a"}, {"text_field": "body"}, "no field 'body'. The fields are: text"),
        ({"text": "a"}, {"text_field": "text", "prompt_field": "text"}, "text_field and prompt_field"),
    ],
)
def test_unknown_or_ambiguous_fields_are_listed(row, keys, expected, refusal):
    assert expected in refusal([row], **keys)


def test_text_without_a_tokenizer_names_the_remedy(refusal):
    assert "Set tokenizer" in refusal([{"text": "a"}], None)


def test_text_is_joined_with_the_end_token_and_cut(prepare):
    data = prepare([{"text": "abc"}, {"text": " "}, {"text": None}, {"text": "defgh"}], max_length=6)
    assert [example.input_ids.tolist() for example in data.source] == [[*b"abc", END, *b"de"], [*b"fgh", END]]
    assert [example.segment_lengths for example in data.source] == [(4, 2), (4,)]
    assert data.source[0].labels.tolist() == [IGNORED, *b"bc", END, IGNORED, *b"e"]
    assert data.counts.reasons == {"no text": 2}


def test_cutting_text_loses_nothing_and_leaves_every_example_a_target(prepare):
    draw = random.Random(0)
    for _ in range(60):
        texts, limit = ["x" * draw.randint(1, 9) for _ in range(draw.randint(1, 6))], draw.randint(4, 7)
        data = prepare([{"text": text} for text in texts], max_length=limit)
        examples = list(data.source)
        assert [i for one in examples for i in one.input_ids] == [i for text in texts for i in (*text.encode(), END)]
        assert data.source.lengths.tolist() == [sum(one.segment_lengths) for one in examples]
        assert all(count_targets(one) and len(one.input_ids) <= limit for one in examples)
        assert data.counts.supervised_tokens == sum(map(count_targets, examples))


@pytest.mark.parametrize("style", ["byte-level", "marked start"])
def test_a_long_text_read_in_parts_gets_the_tokens_of_the_whole(style, prepare, subwords, write):
    words = ["What", " is", " the", " weather", "\n\n", "  ", " fine,", "degrees", "?", "</s>"]
    text, tokenizer = "".join(random.Random(0).choices(words, k=40_000)), subwords(style)
    assert len(text) > 8 * encoder.SEGMENT_CHARACTERS
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    for data in (write("long.txt", text), [{"text": text}]):
        assert [i for example in prepare(data, tokenizer).source for i in example.input_ids.tolist()] == expected


def test_several_text_fields_are_joined_by_a_newline(prepare):
    [example] = prepare([{"a": "x", "b": "y"}], text_field="b,a").source
    assert example.input_ids.tolist() == [*b"y\nx", END]


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        ([10, "9", 2.0, " 1.0e+01", -1], ("2", "9", "10"), [2, 1, 0, 2]),
        (["pos", "neg", None, "pos "], ("neg", "pos"), [1, 0, 1]),
        ([True, "FALSE"], ("false", "true"), [1, 0]),
    ],
)
def test_classes_have_a_stable_order(labels, names, numbers, prepare):
    data = prepare([{"text": "hi", "label": label} for label in labels], task="classify")
    assert data.label_names == names
    assert [example.labels.tolist() for example in data.source] == [[number] for number in numbers]
    assert data.source[0].input_ids.tolist() == list(b"hi")


def test_evaluation_sets_share_the_classes_of_the_training_data(prepare, refusal, write):
    rows = [{"text": f"hi {label}", "label": label} for label in "abc"]
    held_out = [{"text": f"yo {label}", "label": label} for label in "cb"]
    data = prepare(rows, task="classify", eval_data=write("dev.jsonl", held_out))
    assert [example.labels.tolist() for example in data.evaluation["dev"]] == [[2], [1]]
    assert "'c', which no row of data has (first: dev.jsonl, line 1)" in refusal(
        rows[:2], task="classify", eval_data="dev.jsonl"
    )
    assert "the same label" in refusal(rows[:1], task="classify")


def test_an_encoder_keeps_its_closing_token_when_truncated(prepare, subwords):
    from tokenizers.processors import TemplateProcessing

    tokenizer = subwords()
    backend = tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.enable_padding(length=50)
    texts = ["What", "What is the weather in Paris?"]
    data = prepare([{"text": text, "label": text} for text in texts], tokenizer, task="classify", max_length=5)
    assert [one.input_ids.tolist() for one in data.source] == tokenizer(texts, truncation=True, max_length=5).input_ids
    assert data.counts.truncated == 1
