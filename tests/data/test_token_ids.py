"""Rows of token ids, and begin, end and pad tokens that a row holds already."""

import numpy as np
import pytest

from onward.engine.examples import IGNORED

END, PAD, X = 256, 257, IGNORED
IDS = [11, 12, 13, 14, 15, 16]


def only(data):
    [example] = data.source
    return example.input_ids.tolist(), example.labels.tolist(), example.segment_lengths


@pytest.mark.parametrize(
    "marks",
    [
        {"completion_mask": [0, 0, 0, 1, 1, 0]},
        {"assistant_masks": [False, False, False, True, True, False]},
        {"loss_mask": [0.0, 0.0, 0.0, 1.0, 1.0, 0.0]},
        {"label_mask": "[0, 0, 0, 1, 1, 0]"},
        {"completion_mask": [0, 0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 1, 1, 0]},
        {"labels": [*IDS[:5], X], "completion_mask": [0, 0, 0, 1, 1, 1]},
    ],
    ids=str,
)
def test_a_token_is_supervised_only_where_every_mask_has_it(marks, prepare):
    assert only(prepare([{"input_ids": IDS, **marks}])) == (IDS, [X, X, X, 14, 15, X], (6,))


def test_a_prompts_length_masks_the_prompt(prepare):
    assert only(prepare([{"input_ids": IDS, "prompt_len": 4}]))[1] == [X, X, X, X, 15, 16]


def test_torchtunes_mask_marks_what_is_not_learnt(prepare):
    assert only(prepare([{"tokens": IDS, "mask": [True] * 4 + [False] * 2}]))[1] == [X, X, X, X, 15, 16]


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": [0, 1, 0, 1, 2, 3]},
        {"seq_lengths": [2, 4]},
        {"cu_seqlens": [0, 2, 6]},
        {"seq_start_id": [0, 2]},
        {"attention_mask": [1, 1, 2, 2, 2, 2]},
        {"document_ids": [0, 0, 1, 1, 1, 1]},
        {"input_ids": [*IDS, 0, 0], "segment_ids": [1, 1, 2, 2, 2, 2, 0, 0]},
        {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 6, "seq_lengths": [2, 4]},
        {"input_ids": [*IDS, 0, 0], "position_ids": [0, 1, 0, 1, 2, 3, 0, 0]},
    ],
    ids=str,
)
def test_a_packers_boundaries_divide_the_row_and_max_length_holds_for_each_document(marks, prepare):
    data = prepare([{"input_ids": IDS, **marks}], max_length=4)
    assert only(data) == (IDS, [X, 12, X, 14, 15, 16], (2, 4))
    assert (data.longest_document, data.counts.truncated, data.counts.supervised_tokens) == (4, 0, 4)
    assert only(prepare([{"input_ids": IDS, **marks}], max_length=3))[2] == (2, 3)


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        *(({"labels": [*IDS[1:], last]}, "shifted") for last in (END, X, 0, IDS[0], IDS[-1])),
        ({"labels": [X, X, 14, 15, 16, X]}, "shifted"),
        ({"labels": [X, X, X, X, X, 99]}, "shifted"),
        ({"labels": [1, *IDS[:-1]]}, "shifted"),
        ({"labels": IDS[1:]}, "6 input_ids but 5 of labels"),
        ({"labels": [40, 41, 42, X, X, X]}, "encoder-decoder"),
        ({"loss_weights": [0, 0, 0.5, 1, 1, 1]}, "0.5"),
        ({"mask": [0, 0, 0, 1, 1, 1]}, "Rename it"),
        ({"seq_lengths": [2, 3]}, "does not divide"),
        ({"position_ids": [0, 1, 2, 90, 91, 92]}, "skip"),
        ({"input_ids": [*IDS, 0, 0, 0, 0]}, "look like padding"),
    ],
    ids=str,
)
def test_labels_and_marks_that_cannot_be_followed_are_refused(marks, cause, refusal):
    message = refusal([{"input_ids": [1, 2]}, {"input_ids": IDS, **marks}])
    assert cause in message and "line 2" in message


@pytest.mark.parametrize(
    ("ids", "kept"),
    [
        ([5, 6, END, PAD], [5, 6, END]),
        ([5, 6, PAD, PAD], [5, 6]),
        ([5, 6, END, END, END], [5, 6, END]),
        ([5, 6, END, 0, 0], [5, 6, END]),
        ([PAD, PAD, 5, 6, END], [5, 6, END]),
        ([5, 6, 6, 6, 6, 6], [5, 6, 6, 6, 6, 6]),
    ],
)
def test_padding_that_no_mask_shows_is_not_learnt(ids, kept, prepare):
    assert only(prepare([{"input_ids": ids}]))[:2] == (kept, [X, *kept[1:]])


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ({"text": "<s>The weather</s>"}, {"text": "The weather"}),
        ({"text": "\n<s><s>The weather</s>\n</s> \n"}, {"text": "The weather"}),
        ({"prompt": " <s>What is", "completion": "fine</s>\n"}, {"prompt": "What is", "completion": "fine"}),
    ],
)
def test_a_row_that_spells_out_its_begin_or_end_token_gets_no_second(spelled, plain, prepare, subwords):
    tokenizer = subwords()
    ids, labels, _ = only(prepare([spelled], tokenizer))
    assert (ids, labels) == only(prepare([plain], tokenizer))[:2]
    assert ids.count(tokenizer.bos_token_id) == ids.count(tokenizer.eos_token_id) == 1


def test_a_long_text_file_ends_with_one_end_token(prepare, write):
    data = prepare(write("a.txt", "word " * 9000 + "<|endoftext|>\n"))
    assert np.concatenate([example.input_ids for example in data.source]).tolist() == [*b"word " * 9000, END]


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n"])
def test_a_chat_that_spells_out_the_end_of_its_turns_has_each_once(ending, prepare, chatting):
    def chat(ending):
        turns = (("user", "Hi"), ("assistant", "Hello"), ("user", "And"), ("assistant", "Fine"))
        return [{"messages": [{"role": role, "content": text + ending} for role, text in turns]}]

    assert only(prepare(chat(ending), chatting())) == only(prepare(chat(""), chatting()))
