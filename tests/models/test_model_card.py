"""The lines of a model card, run as they stand in a process of their own."""

import json
import random
import re
import textwrap
from pathlib import Path

import pytest
import torch
from tokenizers import processors
from transformers import AutoModel, AutoModelForSequenceClassification

import onward
from onward.data.tokenizer import byte_tokenizer
from support import tiny
from support.processes import run_python

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ mark }}{{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}a{{ mark }}{% endif %}"
)
AWKWARD = "Say \"it's\"\n```\n\\ {0} \u2028\U0001f600'''"
END, PAD, TURN = 256, 257, 258
QUICK = {"precision": "fp32", "fast_path": False, "micro_batch_tokens": 400, "logging_steps": 100, "eval_steps": 100}
LEARNS = QUICK | {"learning_rate": 5e-3, "max_steps": 40, "batch_size": 1, "lr_scheduler_type": "constant"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_card(folder, *wanted, texts=None):
    """The values of these expressions after the card's lines have run in another folder, with only `folder` set."""
    card = (Path(folder) / "README.md").read_text()
    program = textwrap.dedent(card[card.index("\n    ") : card.index("\n## ")])
    if texts:
        program = re.sub("(?m)^texts = .*", lambda _: f"texts = {texts!r}", program)
    program, count = re.subn("(?m)^folder = .*", lambda _: f"folder = {str(Path(folder).resolve())!r}", program)
    assert count == 1
    Path("elsewhere/within").mkdir(parents=True, exist_ok=True)
    report = f"import json; print(json.dumps([{', '.join(wanted)}]))"
    Path("card.py").write_text(f"import os; os.chdir('elsewhere/within')\n{program}\n{report}")
    done = run_python("card.py")
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout.splitlines()[-1])


def chat_model(**changes):
    """Its generation settings know nothing of the token that ends a turn, and would stop at a letter."""
    model, tokenizer = tiny.write_model(Path("base"), initializer_range=0.2, **changes), byte_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|spare|>", "<|no row|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    generation = {"eos_token_id": [ord("H"), PAD], "min_new_tokens": 9, "suppress_tokens": [TURN], "temperature": 0.5}
    (model / "generation_config.json").write_text(json.dumps(generation))
    return str(model)


@pytest.mark.parametrize(
    "extra", [{}, {"lora_rank": 8}, {"lora_rank": 8, "load_in_4bit": True}, {"from_scratch": True}], ids=str
)
def test_a_chat_model_stops_at_the_end_of_its_turn(cli, extra):
    chat = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi"}]
    form = {"system_prompt": AWKWARD, "chat_template_kwargs": {"mark": ":"}}
    model = chat_model(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    onward.train(model=model, data=[{"messages": chat}], output_dir="run", **form, **LEARNS, **extra)
    folders = ["run/final"]
    if extra == {"lora_rank": 8}:
        assert cli("export", "run", "--to", "merged", "--merge").returncode == 0
        folders.append("merged")
    for folder in folders:
        ids, reply, rows = run_card(folder, "ids", "reply", "len(model.get_input_embeddings().weight)")
        assert ids == [*f"s:{AWKWARD}".encode(), TURN, *b"u:Hello!", TURN, *b"a:"]
        assert reply == [*b"Hi", TURN]
        assert rows == 260 + ("from_scratch" in extra)


@pytest.mark.parametrize(("separator", "joint"), [(None, b"\n"), (" => ", b" => ")])
def test_a_plain_prompt_gets_its_separator_and_no_end_token(separator, joint):
    model, tokenizer = (
        tiny.write_model(Path("base"), max_position_embeddings=64, initializer_range=0.2),
        byte_tokenizer(),
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|pad|> $A <|endoftext|>", special_tokens=[("<|pad|>", PAD), ("<|endoftext|>", END)]
    )
    tokenizer.save_pretrained(model)
    rows = [{"prompt": "Hello!", "completion": "Hi"}]
    onward.train(model=model, data=rows, prompt_separator=separator, output_dir="run", **LEARNS)
    assert run_card("run/final", "ids", "reply") == [[PAD, *b"Hello!", *joint], [*b"Hi", END]]


def test_a_model_without_a_tokenizer_stops_at_its_configs_end_token():
    tiny.tiny_config(eos_token_id=7).save_pretrained("base")
    onward.train(model="base", from_scratch=True, data=[{"input_ids": [0, 5, 6, 7]}], output_dir="run", **LEARNS)
    assert run_card("run/final", "reply") == [[5, 6, 7]]


def test_an_adapter_finds_a_base_whose_way_from_it_was_never_typed(tmp_path, monkeypatch):
    tiny.write_model(Path("private/base"), max_position_embeddings=16)
    monkeypatch.chdir("private")
    onward.train(model="base", data=[{"text": "Hi"}], lora_rank=2, max_steps=1, output_dir=tmp_path / "run", **QUICK)
    assert not [path.name for path in (tmp_path / "run/final").iterdir() if b"private" in path.read_bytes()]
    assert run_card(tmp_path / "run/final", "os.path.realpath(base)") == [str(Path("base").resolve())]


def labelled_pairs(count, seed):
    generator, labels = random.Random(seed), ["no", AWKWARD, "yes"]
    texts = ["".join(generator.choices("abcdef", k=generator.randint(1, 14))) for _ in range(2 * count)]
    return [{"text": texts[n], "text_pair": texts[count + n], "label": labels[n % 3]} for n in range(count)]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_classifier_gives_the_evaluations_labels(model_type, lora_rank):
    """The encoder has a head for other labels, and reads pairs. The decoder has no pad token, and pads on the left."""
    torch.manual_seed(0)
    config, tokenizer = tiny.tiny_config(model_type, initializer_range=0.3, num_labels=5), byte_tokenizer()
    if model_type == "bert":
        AutoModelForSequenceClassification.from_config(config).save_pretrained("base")
        tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("sep", 259), ("cls", 258))
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        changes = {"model_input_names": tokenizer.model_input_names}
    else:
        AutoModel.from_config(config).save_pretrained("base")
        changes = {"pad_token": None, "padding_side": "left", "truncation_side": "left"}
    tokenizer.save_pretrained("base")
    path = Path("base/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    rows = labelled_pairs(12, seed=1)
    settings = QUICK | {"task": "classify", "lora_rank": lora_rank, "max_length": 16, "learning_rate": 1e-2}
    onward.train(model="base", data=labelled_pairs(12, 0), eval_data=rows, max_steps=3, output_dir="run", **settings)
    pairs = [(row["text"], row["text_pair"]) for row in rows]
    texts = pairs if model_type == "bert" else ["\n".join(pair) for pair in pairs]
    labels, logits, numbers = run_card("run/final", "labels", "logits.tolist()", "model.config.label2id", texts=texts)

    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor([numbers[r["label"]] for r in rows]))
    assert loss.item() == pytest.approx(tiny.losses("run", "eval_loss")[-1], rel=1e-4)
    correct = sum(label == row["label"] for label, row in zip(labels, rows, strict=True))
    assert correct / len(rows) == pytest.approx(tiny.losses("run", "eval_accuracy")[-1], abs=1e-4)


OWN_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM
from .names import KIND
open(os.environ["MARKER"], "w").close()
class OwnConfig(LlamaConfig):
    model_type = KIND
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(("model_type", "lora_rank"), [("own", 0), ("llama", 2)])
def test_a_models_code_runs_only_where_the_present_command_allows_it(model_type, lora_rank, tmp_path, monkeypatch):
    """Under the type llama, transformers could put its own class in the place of the one that was trained."""
    marker, model = tmp_path / "marker", tiny.write_model(Path("base"), max_position_embeddings=32)
    monkeypatch.setenv("MARKER", str(marker))
    (model / "own.py").write_text(OWN_CODE)
    (model / "names.py").write_text(f"KIND = {model_type!r}")
    (model / "private.py").write_text("# not the model's")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": model_type, "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    data = tiny.write_rows(Path("rows.jsonl"), [{"text": "Hello! Hi"}])
    job = tiny.flags(model=model, data=data, max_steps=1, lora_rank=lora_rank)

    def runs_code(*words, code):
        marker.unlink(missing_ok=True)
        done = run_python("-m", "onward", *words)
        assert done.returncode == code, done.stdout
        return marker.exists()

    assert runs_code("train", *job, "--trust-remote-code", "--output-dir", "run", code=0)
    assert not runs_code("train", *job, "--output-dir", "run", code=2)
    assert not runs_code("train", *job, "--resume-from-checkpoint", "run", "--output-dir", "branch", code=2)
    assert not runs_code("export", "run", "--to", "out", code=2)
    assert runs_code("export", "run", "--to", "out", "--trust-remote-code", code=0)
    assert {path.name for path in Path("out").glob("*.py")} == (set() if lora_rank else {"own.py", "names.py"})
    name = "type(model.get_base_model()).__name__" if lora_rank else "type(model).__name__"
    assert run_card("out", name) == ["OwnModel"]
