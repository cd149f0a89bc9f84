import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from onward.data.prepare import prepare_data
from onward.data.tokenizer import byte_tokenizer
from onward.engine.examples import IGNORED
from onward.errors import InputError
from onward.settings.load import load_settings
from onward.tasks import TASKS

SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "[INST]"]
CORPUS = ["What is the weather in Paris?\n\nThe weather is fine, thank you.\n  It is 18 degrees (and the sun shines)!"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def write():
    """Writes bytes or text as they are, and a list as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def prepare(write):
    """Prepares `data`, which may be a list of rows, with one token a byte unless another tokenizer is given."""

    def prepare(data, using="bytes", *, vocab_size=50_000, rows=None, keep_columns=False, **keys):
        if isinstance(data, list):
            data = write("rows.jsonl", data)
        settings = load_settings(overrides={"model": "tiny", "data": data, "max_length": 1024, **keys})
        tokenizer = byte_tokenizer() if using == "bytes" else using
        return prepare_data(
            settings,
            tokenizer,
            TASKS[settings.task].formats,
            vocab_size=vocab_size,
            rows=rows,
            keep_columns=keep_columns,
        )

    return prepare


@pytest.fixture
def refusal(prepare):
    def refusal(*arguments, **keys):
        with pytest.raises(InputError) as raised:
            prepare(*arguments, **keys)
        assert raised.value.remedy
        return str(raised.value)

    return refusal


@pytest.fixture
def learnt():
    """The supervised text of each example, with a bar between spans."""

    def learnt(data, tokenizer=None):
        tokenizer, texts = tokenizer or byte_tokenizer(), []
        for example in data.source:
            runs = re.finditer(b"\x01+", (example.labels != IGNORED).tobytes())
            texts.append("|".join(tokenizer.decode(example.labels[run.start() : run.end()]) for run in runs))
        return texts

    return learnt


@pytest.fixture
def subwords():
    """A tokenizer with merges and a start token: byte-level, or one that marks a text's start as Llama 2's does."""

    def subwords(style="byte-level"):
        backend = Tokenizer(models.BPE())
        if style == "byte-level":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.decoder = decoders.Replace("▁", " ")
        trainer = trainers.BpeTrainer(
            vocab_size=320,
            special_tokens=SPECIAL_TOKENS,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(CORPUS, trainer)
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")

    return subwords


@pytest.fixture
def chatting(subwords):
    """A tokenizer with one of the test templates, by default without its generation markers."""

    def chatting(family="chatml", *, markers=False):
        tokenizer = subwords()
        template = (Path(__file__).parent / "templates" / f"{family}.jinja").read_text()
        if not markers:
            template = re.sub(r"(\{%-? )endgeneration", r"\1endif", template)
            template = re.sub(r"(\{%-? )generation", r"\1if true", template)
        tokenizer.chat_template = template
        return tokenizer

    return chatting
