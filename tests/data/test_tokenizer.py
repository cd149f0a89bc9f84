from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from onward.data.tokenizer import load_tokenizer
from onward.errors import InputError
from onward.settings.load import load_settings

TEXT = "".join(map(chr, range(128))) + " café ☀ , isn't  \n"


def load(folder, **keys):
    settings = load_settings(overrides={"model": "tiny", "data": "rows.jsonl", **keys})
    template = Path(settings.chat_template or "absent")
    return load_tokenizer(settings, folder, template if template.is_dir() else None)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "gpt2", "bert"])
def test_stock_transformers_loads_the_byte_tokenizer(model_type):
    load(None, tokenizer="bytes").save_pretrained("final")
    AutoConfig.for_model(model_type).save_pretrained("final")
    tokenizer = AutoTokenizer.from_pretrained("final")
    assert tokenizer.encode(TEXT) == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id, len(tokenizer)) == (256, 257, 258)


def test_the_template_and_the_end_token_are_saved_with_the_tokenizer(subwords, chatting, write):
    subwords().save_pretrained("base")
    chatting().save_pretrained("instruct")
    template = chatting().chat_template
    for source in ("instruct", write("mine.jinja", template.replace("\n", "\r\n").encode("utf-8-sig"))):
        load(Path("base"), chat_template=source, eos_token="<|im_end|>").save_pretrained("final")
        saved = AutoTokenizer.from_pretrained("final")
        assert (saved.chat_template, saved.eos_token) == (template, "<|im_end|>")
        assert saved.get_vocab() == subwords().get_vocab()


def test_a_model_without_tokenizer_files_has_none():
    AutoConfig.for_model("llama").save_pretrained("bare")
    assert load(Path("bare")) is None


@pytest.mark.parametrize(
    ("folder", "keys", "cause"),
    [
        ("bare", {"tokenizer": "bare"}, "holds no tokenizer"),
        ("bare", {"eos_token": "x"}, "needs a tokenizer"),
        ("broken", {}, "Cannot load the tokenizer"),
        ("base", {"eos_token": "<|absent|>"}, "not a token"),
        ("base", {"chat_template": "templates/absent.jinja"}, "no file or folder"),
        ("base", {"chat_template": "base"}, "has no chat template"),
        ("base", {"chat_template": "{{ messages }}"}, "a template's text"),
    ],
)
def test_a_tokenizer_that_cannot_be_had_is_refused(folder, keys, cause, subwords, write):
    write("bare/config.json", "{}")
    write("broken/tokenizer.json", "{")
    subwords().save_pretrained("base")
    with pytest.raises(InputError, match=cause):
        load(Path(folder), **keys)
