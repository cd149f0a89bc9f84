"""The templates that onward ships. The expected texts follow the formats that the models' makers publish."""

from pathlib import Path

import pytest

from onward.data.chat.template import end_of_turn_tokens
from onward.data.tokenizer import load_tokenizer
from onward.settings.load import load_settings

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Paris?"), ("assistant", "Fine")]
ROW = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
MARKERS = {
    "chatml": ["<|im_end|>", "<|im_start|>"],
    "llama3": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
}
WRITTEN = {
    "llama3": "<s>"
    + "".join(f"<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>" for role, content in TURNS),
    "gemma": "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
    "<start_of_turn>user\nParis?<end_of_turn>\n<start_of_turn>model\nFine<end_of_turn>\n",
}


def named(tokenizer, name):
    tokenizer.save_pretrained("base")
    return load_tokenizer(load_settings(None, {"model": "base", "data": "x", "chat_template": name}), Path("base"))


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_chat_is_written_in_the_format_and_its_replies_end_on_a_token(name, has_markers, subwords, prepare):
    tokenizer, end = subwords(), MARKERS[name][0] if has_markers else "</s>"
    tokenizer.add_tokens(MARKERS[name] * has_markers, special_tokens=True)
    tokenizer = named(tokenizer, name)
    example = prepare([ROW], tokenizer).source[0]
    assert tokenizer.decode(example.input_ids) == WRITTEN[name].replace(MARKERS[name][0], end)
    assert tokenizer.decode(example.labels[example.labels >= 0]) == f"Hello{end}Fine{end}"
    assert tokenizer.convert_tokens_to_ids(end) in end_of_turn_tokens(tokenizer)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_format_without_tool_calls_refuses_them(name, subwords, refusal):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}]}
    assert "chatml" in refusal([{"messages": [ROW["messages"][1], call]}], named(subwords(), name))


@pytest.mark.parametrize(("markers", "name"), [*((tokens, name) for name, tokens in MARKERS.items()), ([], "chatml")])
def test_a_base_model_is_told_the_template_of_its_own_markers(markers, name, refusal):
    tokenizer = load_tokenizer(load_settings(None, {"model": "base", "data": "x"}), None)
    tokenizer.add_tokens(markers, special_tokens=True)
    assert f"Set chat_template to {name}," in refusal([ROW], tokenizer)
