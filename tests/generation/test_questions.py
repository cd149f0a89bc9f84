"""Rows as prompts, against `apply_chat_template` and against the tokens that training sees before the reply."""

import pytest

from onward.data.encoder import Encoder
from onward.data.questions import read_questions
from onward.recipe.inputs import load_inputs
from onward.recipe.model_inputs import load_model_inputs
from onward.settings.load import load_settings
from support import tiny

USER, REPLY = {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "It is 4."}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}


def settings_for(model, folder, rows, **changes):
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    return load_settings(None, {"model": str(model), "data": str(data), "chat_template": "chatml", **changes})


def questions_of(settings):
    tokenizer = load_model_inputs(settings).tokenizer
    return list(read_questions(settings.data[0], settings, Encoder(tokenizer))), tokenizer


@pytest.mark.parametrize(
    ("row", "asked", "answer"),
    [
        ({"messages": [USER, REPLY, USER, REPLY]}, [USER, REPLY, USER], "It is 4."),
        ({"messages": [USER]}, [USER], None),
        ({"messages": [USER], "answer": 4}, [USER], "4"),
        ({"messages": [USER, REPLY], "answer": "4", "label": False}, [USER], "4"),
        ({"prompt": [USER], "solution": "x"}, [USER], None),
        ({"prompt": [USER], "completion": [REPLY]}, [USER], "It is 4."),
        ({"instruction": "2 + 2?"}, [USER], None),
        ({"prompt": [USER], "chosen": [REPLY], "rejected": "5"}, [USER], "It is 4."),
        ({"Question": "2 + 2?", "Answer": "4"}, "2 + 2?\n", "4"),
        ({"prompt": "2 + 2 = "}, "2 + 2 = ", None),
        ({"text": "2 + 2"}, "2 + 2", None),
        ({"input_ids": [65, 66, 67, 256], "labels": [-100, -100, 67, 256]}, "AB", "C"),
    ],
)
def test_a_row_gives_its_prompt_and_its_answer(tiny_model, tmp_path, row, asked, answer):
    [question], tokenizer = questions_of(settings_for(tiny_model, tmp_path, [row]))
    text = asked
    if isinstance(asked, list):
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert (question.prompt, question.answer, question.columns) == (asked, answer, row)
    assert question.prompt_ids == tokenizer.encode(text) and question.place.endswith("rows.jsonl, line 1")


def test_a_prompt_is_what_training_puts_before_the_reply(tiny_model, tmp_path):
    rows = [{"messages": [USER, REPLY]}, {"messages": [USER, CALL]}, {"prompt": "a", "completion": "b"}]
    settings = settings_for(tiny_model, tmp_path, rows, system_prompt="Be brief.")
    (questions, tokenizer), examples = questions_of(settings), load_inputs(settings).data.source
    for index, question in enumerate(questions):
        ids, start = examples[index].input_ids.tolist(), int((examples[index].labels >= 0).argmax())
        assert question.prompt_ids == ids[:start]
        assert tokenizer.decode(ids[start:]).startswith(question.answer + tokenizer.eos_token)


def test_a_row_without_a_prompt_keeps_its_place(tiny_model, tmp_path):
    questions, _ = questions_of(settings_for(tiny_model, tmp_path, [{"prompt": "a"}, {"prompt": ""}, {"prompt": "b"}]))
    assert questions[1].endswith("line 2 has no prompt") and questions[2].prompt == "b\n"
