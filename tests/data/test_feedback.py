"""Pairs and labelled replies, in the forms in which people have them."""

import shutil

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from onward.data.formats.records import Tokens
from onward.data.pairs import comparable
from onward.data.preview import documents, token_spans
from onward.errors import InputError
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from support import tiny

END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


ASKED, GOOD, BAD = turns("Q"), turns("Q", "yes")[1:], turns("Q", "no")[1:]


@pytest.fixture
def read(tiny_model, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)

    def inputs_of(rows, **settings):
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        given = {"model": tiny_model, "data": data, "task": "dpo", "chat_template": tmp_path / "template.jinja"}
        return load_inputs(load_settings(None, given | settings))

    return inputs_of


def shown(inputs, index=0):
    spans = (token_spans(one, inputs.tokenizer, classify=False) for one in documents(inputs.data.source[index]))
    return ["".join(f"[{text}]" if learnt else text for text, learnt in one) for one in spans]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "Q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"instruction": "Q", "input": "", "output": "yes", "chosen": "yes", "rejected": "no"},
        {"instruction": "Q", "output": "yes", "rejected": "no"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"messages": ASKED + GOOD, "rejected_response": "no"},
        {"prompt": ASKED, "chosen": turns("Q", f"yes{END}")[1:], "rejected": BAD},
    ],
)
def test_every_form_of_a_chat_pair_gives_the_same_two_sides(read, row):
    assert shown(read([row])) == [f"user: Q{END}assistant: [{reply}{END}]" for reply in ("yes", "no")]


@pytest.mark.parametrize(
    ("row", "sides"),
    [
        (
            {"prompt": "Sky is", "chosen": " blue", "rejected": f" red{END}"},
            [f"Sky is[ blue{END}]", f"Sky is[ red{END}]"],
        ),
        ({"chosen": "Sky is blue", "rejected": "Sky is red"}, [f"Sky is[ blue{END}]", f"Sky is[ red{END}]"]),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: I do", "rejected": "\n\nHuman: Q\n\nAssistant: I won't"},
            [f"\n\nHuman: Q\n\nAssistant:[ I {reply}{END}]" for reply in ("do", "won't")],
        ),
        (
            {"chosen": turns("A", "B", "Q", "yes"), "rejected": turns("A", "B", "Q", "no")},
            [f"user: A{END}assistant: B{END}user: Q{END}assistant: [{reply}{END}]" for reply in ("yes", "no")],
        ),
        (
            {"chosen": turns("Q", "yes"), "rejected": turns("R", "no")},
            [f"user: Q{END}assistant: [yes{END}]", f"user: R{END}assistant: [no{END}]"],
        ),
    ],
)
def test_only_the_replies_are_supervised(read, row, sides):
    assert shown(read([row])) == sides


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_start_token_stands_once_and_never_before_a_reply(read, tiny_model, tmp_path, as_chat):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, bos_token="<|pad|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|pad|> $A", special_tokens=[("<|pad|>", 257)])
    tokenizer.save_pretrained(model := shutil.copytree(tiny_model, tmp_path / "model"))
    (tmp_path / "template.jinja").write_text("{{ bos_token }}" + TEMPLATE)
    sides = (ASKED, GOOD, BAD) if as_chat else ("Q ", "yes", "no")
    inputs = read([dict(zip(("prompt", "chosen", "rejected"), sides, strict=True))], model=model)
    prompt = f"user: Q{END}assistant: " if as_chat else "Q "
    assert shown(inputs) == [f"<|pad|>{prompt}[{reply}{END}]" for reply in ("yes", "no")]


def test_an_implicit_prompt_is_never_cut_inside_a_special_token(read):
    row = {"chosen": f"Q is{END} then yes", "rejected": "Q is<|pad|> then no"}
    assert shown(read([row])) == [f"Q is[{END} then yes{END}]", f"Q is[<|pad|> then no{END}]"]


def test_pairs_that_teach_nothing_are_skipped_and_counted(read):
    pairs = [("p ", "a" * 20, "b"), ("p ", "same", "same"), ("p ", "x" * 9 + "a", "x" * 9 + "b"), ("p" * 9, "a", "b")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in [*pairs, ("p ", "a", "")]]
    inputs = read(rows, max_length=8)
    assert shown(inputs) == ["p [aaaaaa]", f"p [b{END}]"]
    assert inputs.data.counts.truncated == 1
    assert inputs.data.counts.reasons == {
        "chosen and rejected replies that are equal": 1,
        "replies that are equal within max_length (8 tokens)": 1,
        "a prompt that fills max_length (8 tokens)": 1,
        "no rejected reply": 1,
    }


def test_a_token_that_merges_with_the_prompt_on_one_side_counts_on_both():
    merged, apart = (Tokens(*map(np.array, side)) for side in (([1, 9, 4], [-100, 9, 4]), ([1, 2, 5], [-100, -100, 5])))
    assert [side.labels.tolist() for side in comparable([[merged], [apart]], 8)] == [[-100, 9, 4], [-100, 2, 5]]


def test_a_labelled_chat_is_judged_by_its_last_reply(read):
    inputs = read([{"messages": turns("A", "B", "Q", "no"), "kto_tag": False}], task="kto")
    assert shown(inputs) == [f"user: A{END}assistant: B{END}user: Q{END}assistant: [no{END}]"]
    assert inputs.data.source[0].extras == {"label": False}


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("dpo", {"prompt": "p", "completion": "c"}, "learns from pairs"),
        ("kto", {"prompt": "p", "completion": "c"}, "labelled replies"),
        ("kto", {"prompt": "p", "completion": "c", "label": "maybe"}, "line 1: the row has the label 'maybe'"),
        ("kto", {"prompt": "p", "chosen": "a", "rejected": "b"}, "task: dpo"),
        ("reward", {"prompt": "p", "chosen": "a", "rejected": "b", "margin": "wide"}, "line 1: the margin"),
    ],
)
def test_rows_of_another_kind_are_refused(read, task, row, message):
    with pytest.raises(InputError, match=message):
        read([row], task=task)


def test_the_data_command_shows_both_sides_and_lm_names_the_task(cli, tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "p ", "chosen": "a", "rejected": "b"}])
    flags = tiny.flags(model=tiny_model, data=data)
    assert f"Chosen\np [[a{END}]]\nRejected\np [[b{END}]]" in cli("data", *flags, "--task", "dpo").stdout
    assert "task: dpo learns from both" in cli("data", *flags).stdout
