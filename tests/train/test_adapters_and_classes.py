"""LoRA, QLoRA and classification."""

import json
import random

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

import onward
from onward.data.tokenizer import byte_tokenizer
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import tiny

IDS = torch.tensor([list(b"12 + 7\nis 19")])


def held_out_loss(model, rows):
    total = count = 0
    for row in rows:
        prompt, answer = [*row["prompt"].encode(), 10], [*row["completion"].encode(), 256]
        total += model(
            torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])
        ).loss.item() * len(answer)
        count += len(answer)
    return total / count


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("llama", {"lora_modules_to_save": "lm_head,embed_tokens"}),
        ("llama", {"lora_target_modules": "q_proj,lm_head"}),
    ],
    ids=str,
)
def test_peft_loads_the_adapter_and_a_merge_has_its_logits(cli, job, tmp_path, model_type, extra):
    model, rows = tiny.write_model(tmp_path / "model", model_type, tie_word_embeddings=True), tiny.sum_rows(4, seed=1)
    result = onward.train(**job | extra | {"model": model}, lora_rank=4, eval_data=rows, output_dir=tmp_path / "run")
    adapted = AutoPeftModelForCausalLM.from_pretrained(result.final_dir).eval()
    assert held_out_loss(adapted, rows) == pytest.approx(result.eval_loss, rel=1e-5)
    assert result.eval_loss < tiny.losses(tmp_path / "run", "eval_loss")[0] - 0.05
    assert cli("export", tmp_path / "run", "--to", tmp_path / "merged", "--merge").returncode == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, adapted(IDS).logits, atol=2e-5, rtol=0)


def test_lora_on_the_fast_path_takes_the_stock_paths_steps(job, tmp_path):
    settings = job | {"model": tiny.write_model(tmp_path / "model"), "lora_rank": 4, "max_steps": 3}
    for fast in (True, False):
        onward.train(**settings, fast_path=fast, output_dir=tmp_path / str(fast))
    for key in ("loss", "grad_norm"):
        assert tiny.losses(tmp_path / "True", key) == pytest.approx(tiny.losses(tmp_path / "False", key), rel=1e-4)


def test_frozen_weights_get_no_master_no_gradient_and_no_place_in_a_checkpoint(job, tmp_path):
    settings = load_settings(
        None, job | {"lora_rank": 2, "precision": "bf16", "max_steps": 1, "output_dir": tmp_path / "run"}
    )
    with open_job(settings, 0) as opened:
        opened.trainer.train()
        frozen = [p for p in opened.train_state.objective.parameters() if not p.requires_grad]
        assert {(p.dtype, p.grad) for p in frozen} == {(torch.bfloat16, None)}
        assert all("lora_" in name for name in opened.train_state.weights.masters)
    stored = load_file(next(tmp_path.glob("run/checkpoints/*/*.safetensors")))
    assert all("lora_" in key for key in stored if not key.startswith("rng/")) and len(stored) > 28


def test_qlora_resumes_exactly_and_merges_into_the_rounded_weights(cli, job, tmp_path):
    model = tiny.write_model(tmp_path / "model", hidden_size=64, intermediate_size=128, attention_dropout=0.1)
    rows = tiny.sum_rows(4, seed=1)
    settings = job | {"model": model, "lora_rank": 4, "load_in_4bit": True, "eval_data": rows, "eval_steps": 3}
    result = onward.train(**settings, output_dir=tmp_path / "a")
    for _ in range(2):
        onward.train(**settings, stop_at_step=4, output_dir=tmp_path / "b")
    assert tiny.last_state(tmp_path / "a") == tiny.last_state(tmp_path / "b")
    assert result.eval_loss < tiny.losses(tmp_path / "a", "eval_loss")[0] - 0.05
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu").train()
    adapted = PeftModel.from_pretrained(base, result.final_dir).eval()
    assert cli("export", tmp_path / "a", "--to", tmp_path / "merged", "--merge").returncode == 0
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert held_out_loss(merged, rows) == pytest.approx(result.eval_loss, rel=1e-4)
    assert held_out_loss(adapted, rows) == pytest.approx(result.eval_loss, rel=1e-2)


def coloured_rows(count, seed):
    generator, letters = random.Random(seed), {"red": "abc", "green": "mno", "blue": "xyz"}
    labels = [generator.choice(list(letters)) for _ in range(count)]
    return [
        {"text": "".join(generator.choices(letters[label], k=generator.randint(3, 20))), "label": label}
        for label in labels
    ]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_classifier_learns_and_stock_code_gives_its_labels(tmp_path, model_type, lora_rank):
    from transformers import AutoModel

    torch.manual_seed(0)
    AutoModel.from_config(tiny.tiny_config(model_type, pad_token_id=257, initializer_range=0.1)).save_pretrained(
        tmp_path / "model"
    )
    byte_tokenizer().save_pretrained(tmp_path / "model")
    held_out = coloured_rows(30, seed=1)
    settings = {
        "model": tmp_path / "model",
        "task": "classify",
        "data": coloured_rows(64, seed=0),
        "eval_data": held_out,
        "lora_rank": lora_rank,
        "learning_rate": 5e-3,
        "max_steps": 40,
        "precision": "fp32",
        "micro_batch_tokens": 200,
    }
    assert onward.train(**settings, stop_at_step=5, output_dir=tmp_path / "run").status == "stopped"
    final = onward.train(**settings, output_dir=tmp_path / "run").final_dir
    assert tiny.losses(tmp_path / "run", "eval_accuracy")[-1] > 0.9
    names = json.loads((final / "labels.json").read_text())["id2label"]
    assert list(names.values()) == ["blue", "green", "red"]
    if lora_rank:
        model = AutoPeftModelForSequenceClassification.from_pretrained(
            final, id2label=dict(enumerate(names.values()))
        ).eval()
    else:
        model = AutoModelForSequenceClassification.from_pretrained(final)
    tokenizer = AutoTokenizer.from_pretrained(final)
    logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in held_out])
    wanted = torch.tensor([list(model.config.id2label.values()).index(row["label"]) for row in held_out])
    assert torch.nn.functional.cross_entropy(logits, wanted).item() == pytest.approx(
        tiny.losses(tmp_path / "run", "eval_loss")[-1], rel=1e-3
    )


@pytest.mark.parametrize("model_type", ["mamba", "phimoe"])
def test_the_default_adapters_leave_out_layers_that_cannot_take_one(job, tmp_path, model_type):
    model = tiny.write_model(tmp_path / "model", model_type)
    result = onward.train(**job | {"model": model, "max_steps": 1}, lora_rank=2, output_dir=tmp_path / "run")
    assert AutoPeftModelForCausalLM.from_pretrained(result.final_dir)(IDS).logits.isfinite().all()


def test_a_trained_head_goes_on_with_pairs_and_their_token_types(tmp_path):
    from transformers import BertTokenizer

    words, names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"], ["same", "other", "mixed"]
    tokenizer = BertTokenizer({word: number for number, word in enumerate(words)})
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = tiny.tiny_config("bert", id2label=dict(enumerate(names)), initializer_range=0.5, **dropout)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    def rows(first):
        return [{"premise": first, "hypothesis": "c d e"[: 2 * n + 1], "label": name} for n, name in enumerate(names)]

    def stock_loss(first):
        batch = tokenizer([first] * 3, [row["hypothesis"] for row in rows(first)], padding=True, return_tensors="pt")
        return model(**batch, labels=torch.arange(3)).loss.item()

    settings = {"model": tmp_path / "model", "task": "classify", "max_steps": 1, "precision": "fp32"}
    onward.train(**settings, data=rows("a b"), eval_data=rows("f"), output_dir=tmp_path / "run")
    assert tiny.losses(tmp_path / "run")[0] == pytest.approx(stock_loss("a b"), rel=1e-4)
    assert tiny.losses(tmp_path / "run", "eval_loss")[0] == pytest.approx(stock_loss("f"), rel=1e-4)
