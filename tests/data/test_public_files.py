"""The public sample files, through a real tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from support import SHARED

pytestmark = [pytest.mark.shared, pytest.mark.hub]
DATA = SHARED / "data"


@pytest.fixture(scope="module")
def instruct():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_sharegpt_gets_the_tokens_of_the_template_and_learns_the_replies(prepare, instruct, learnt):
    path = DATA / "sharegpt_fastchat_dummy.json"
    chats = [row["conversations"] for row in json.loads(path.read_text())]
    data = prepare(str(path), instruct)
    roles = {"human": "user", "gpt": "assistant"}
    for example, text, turns in zip(data.source, learnt(data, instruct), chats, strict=True):
        messages = [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]
        assert example.input_ids.tolist() == instruct.apply_chat_template(messages)["input_ids"]
        assert text == "|".join(turn["value"] + "<|im_end|>" for turn in turns if turn["from"] == "gpt")


def test_of_a_preference_pair_only_the_chosen_reply_is_learnt(prepare, instruct, learnt):
    path = DATA / "pairs_sharegpt.json"
    expected = [row["chosen"]["value"] + "<|im_end|>" for row in json.loads(path.read_text())]
    assert learnt(prepare(str(path), instruct, max_length=8192), instruct) == expected


def test_shakespeare_gets_the_tokens_of_the_whole_text(prepare, instruct):
    path = DATA / "tinyshakespeare.txt"
    tokens = [token for example in prepare(str(path), instruct).source for token in example.input_ids.tolist()]
    assert tokens == [*instruct.encode(path.read_text(), verbose=False), instruct.eos_token_id]


@pytest.mark.parametrize(
    ("name", "keys", "rows", "skipped"),
    [
        ("gsm8k_test.jsonl", {}, 1319, 0),
        ("alpaca_en_demo.json", {}, 999, 0),
        ("pairs_alpaca.json", {}, 1100, 0),
        ("ag_news_test.csv", {"task": "classify", "label_field": 1, "text_field": "2,3"}, 7600, 0),
        ("odd_parts_loss_weight.jsonl", {}, 150, 0),
        ("odd_sharegpt_missing_turns.json", {}, 1, 0),
    ],
)
def test_every_row_is_accounted_for(name, keys, rows, skipped, prepare, instruct):
    counts = prepare(str(DATA / name), instruct, **keys).counts
    assert (counts.rows, counts.examples, counts.skipped) == (rows, rows - skipped, skipped)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("odd_content_parts_image.jsonl", "images"),
        ("odd_python_repr_not_json.jsonl", "Python dict"),
        ("odd_tool_calls_no_content.jsonl", "drops the list of tools"),
    ],
)
def test_the_rest_is_refused_for_a_stated_reason(name, cause, refusal, instruct):
    assert cause in refusal(str(DATA / name), instruct)
