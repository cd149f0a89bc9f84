"""Training on data as it comes: packed text, mixes, token budgets, Muon, and rows with little to supervise."""

import csv
import json
import math
import random
import re
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onward
from onward.data.datasets import Concatenation
from onward.engine.examples import IGNORED
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import tiny
from support.tiny import flags

END, LENGTH = 256, 16
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_text(path, letters, examples):
    """With its end token, the text fills that many examples."""
    path.write_text("".join(random.Random(letters).choices(letters, k=examples * LENGTH - 1)))
    return str(path)


@pytest.fixture
def plain_model(tmp_path):
    """No dropout, and weights large enough that what a token attends to shows in its loss."""
    return tiny.write_model(tmp_path / "model", initializer_range=0.2)


@pytest.fixture
def mix(tiny_model, tmp_path):
    return {
        "model": str(tiny_model),
        "data": [
            {"path": write_text(tmp_path / "web.txt", "abc", 40), "weight": 1},
            {"path": write_text(tmp_path / "books.txt", "xyz", 5), "weight": 3},
        ],
        "max_length": LENGTH,
        "batch_tokens": 4 * LENGTH,
        "max_train_tokens": 40 * LENGTH - 10,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "logging_steps": 1,
    }


def stock_loss(model, pieces):
    """Each piece on its own."""
    ids = [torch.tensor([piece]) for piece in pieces if len(piece) > 1]
    return sum(model(one, labels=one).loss * (one.numel() - 1) for one in ids) / sum(one.numel() - 1 for one in ids)


def test_a_mix_keeps_its_shares_and_the_launch_says_how_often_each_source_is_seen(cli, mix, tmp_path, monkeypatch):
    (tmp_path / "mix.yaml").write_text(json.dumps(mix))
    result = cli("train", tmp_path / "mix.yaml", "--output-dir", tmp_path / "said")
    assert result.returncode == 0 and "web 0.25 times, books 6 times" in result.stderr

    drawn, fetch = Counter(), Concatenation.__getitem__
    with open_job(load_settings(None, mix | {"output_dir": tmp_path / "run"}), 0) as opened:
        monkeypatch.setattr(Concatenation, "__getitem__", lambda self, i: drawn.update([int(i)]) or fetch(self, i))
        opened.trainer.train()
    drawn[0] -= 1  # the first example also tries the finished weights
    web, books = [drawn[index] for index in range(40) if drawn[index]], [drawn[index] for index in range(40, 45)]
    assert (web, books) == ([1] * 10, [6] * 5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_mix_resumes_exactly_from_moved_files_and_a_new_cache(mix, tmp_path, monkeypatch, optimizer):
    settings = mix | {"optimizer": optimizer, "eval_fraction": 0.2, "eval_steps": 4}
    onward.train(**settings, output_dir=tmp_path / "a")
    for step in (1, 7):
        assert onward.train(**settings, stop_at_step=step, output_dir=tmp_path / "b").status == "stopped"
    (tmp_path / "moved").mkdir()
    settings["data"][0]["path"] = str((tmp_path / "web.txt").rename(tmp_path / "moved/web.txt"))
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "new cache"))
    onward.train(**settings, output_dir=tmp_path / "b")
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert tiny.history(tmp_path / "b") == tiny.history(tmp_path / "a")


def test_every_step_takes_batch_tokens_until_the_budget_is_reached(mix, tmp_path):
    onward.train(**mix | {"data": write_text(tmp_path / "short.txt", "abc", 7)}, output_dir=tmp_path / "run")
    with (tmp_path / "run/training_log.csv").open() as file:
        tokens = [int(row["training_tokens"]) for row in csv.DictReader(file)]
    assert tokens == [step * mix["batch_tokens"] for step in range(1, 11)]


def test_each_evaluation_set_has_its_own_loss(mix, tmp_path):
    sizes = {"near": ("xyz", 1), "far": ("mno", 3)}
    paths = {name: write_text(tmp_path / f"{name}.txt", *size) for name, size in sizes.items()}
    result = onward.train(**mix, eval_data=list(paths.values()), output_dir=tmp_path / "run")
    model, last = AutoModelForCausalLM.from_pretrained(result.final_dir), {}
    for name in sizes:
        tokens = [*(tmp_path / f"{name}.txt").read_bytes(), END]
        last[name] = tiny.losses(tmp_path / "run", f"eval_{name}_loss")[-1]
        pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)]
        assert last[name] == pytest.approx(stock_loss(model, pieces).item(), rel=1e-5)
    assert result.eval_loss == pytest.approx((last["near"] + 3 * last["far"]) / 4, rel=1e-5)


@pytest.mark.parametrize("fast_path", [True, False])
def test_packed_documents_do_not_attend_to_each_other(plain_model, tmp_path, fast_path):
    texts = ["one", "two and more", "a third, which is cut twice", "4"]
    pieces, filled = [], 0
    for text in texts:
        for place, token in enumerate([*text.encode(), END]):
            if place == 0 or filled % LENGTH == 0:
                pieces.append([])
            pieces[-1].append(token)
            filled += 1
    settings = {"max_length": LENGTH, "max_steps": 1, "precision": "fp32", "fast_path": fast_path}
    onward.train(model=plain_model, data=[{"text": text} for text in texts], **settings, output_dir=tmp_path / "run")

    model = AutoModelForCausalLM.from_pretrained(plain_model)
    (loss := stock_loss(model, pieces)).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    [entry] = [entry for entry in tiny.history(tmp_path / "run") if "loss" in entry]
    assert (entry["loss"], entry["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_muon_is_torchs_on_the_hidden_matrices_with_adamw_for_the_rest(plain_model, tmp_path):
    ids, rate = list(b"the quick brown fox jumps"), 1e-2
    keys = {"lr_scheduler_type": "constant", "warmup_steps": 0, "max_grad_norm": 0, "precision": "fp32"}
    keys |= {"optimizer": "muon", "learning_rate": rate, "weight_decay": 0.1, "max_steps": 2}
    onward.train(model=plain_model, data=[{"input_ids": ids}], **keys, output_dir=tmp_path / "run")

    model = AutoModelForCausalLM.from_pretrained(plain_model)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    hidden = [p for p in model.model.layers.parameters() if p.dim() == 2]
    rest = [
        {"params": [model.lm_head.weight, model.model.embed_tokens.weight], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    muon = torch.optim.Muon(hidden, rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest, rate)
    for _ in range(2):
        model.zero_grad()
        stock_loss(model, [ids]).backward()
        muon.step()
        adamw.step()
    trained = tiny.final_weights(tmp_path / "run")
    for name, weight in model.state_dict().items():
        # Muon orthogonalises in bf16, which magnifies the last bits of the gradient.
        assert (trained[name] - weight).norm() < 0.1 * (weight - before[name]).norm(), name


def test_a_classifier_learns_from_a_spreadsheets_table_without_a_header(cli, plain_model, tmp_path):
    draw, letters = random.Random(0), {"10": "abc", "2": "xyz"}
    rows = [(label, *("".join(draw.choices(letters[label], k=5)) for _ in range(2))) for label in [*letters] * 20]
    with (tmp_path / "table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    settings = flags(model=plain_model, data=tmp_path / "table.csv", task="classify", label_field=1, text_field="2,3")
    settings += flags(eval_fraction=0.25, max_steps=15, learning_rate=5e-3, precision="fp32")
    assert cli("train", *settings, "--output-dir", tmp_path / "run").returncode == 0
    assert tiny.losses(tmp_path / "run", "eval_accuracy")[-1] > 0.85
    assert json.loads((tmp_path / "run/final/config.json").read_text())["id2label"] == {"0": "2", "1": "10"}


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_model_learns_to_stop_where_the_pad_token_is_the_end_token(tmp_path, as_chat):
    """Each answer has one supervised end token, no padding is supervised, and the model stops."""
    model = tiny.write_model(tmp_path / "model", tie_word_embeddings=True)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, TEMPLATE
    tokenizer.save_pretrained(model)
    answers = {"a": "one", "b": "two", "c": "three", "d": "f"}
    keys = ("instruction", "output") if as_chat else ("prompt", "completion")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [dict(zip(keys, pair, strict=True)) for pair in answers.items()])
    settings = {"model": model, "data": data, "max_steps": 120, "learning_rate": 1e-2, "precision": "fp32"}

    wanted = [[*answer.encode(), END] for answer in answers.values()]
    source = load_inputs(load_settings(None, settings)).data.source
    assert [example.labels[example.labels != IGNORED].tolist() for example in source] == wanted

    final = onward.train(**settings, output_dir=tmp_path / "run").final_dir
    assert tiny.losses(tmp_path / "run", "supervised_tokens")[-1] == 120 * sum(map(len, wanted))
    trained = AutoModelForCausalLM.from_pretrained(final)
    for question, answer in zip(answers, wanted, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([tokenizer.encode(prompt if as_chat else question + "\n")])
        output = trained.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20)
        assert output[0, ids.shape[1] :].tolist() == answer


def test_rows_whose_answer_is_cut_off_are_counted_and_never_logged_as_no_loss(cli, tiny_model, tmp_path):
    """Such rows are reported, every loss is finite and above 0, and with no others the run is refused."""
    long, short = [{"prompt": "p" * 40, "completion": "yes"}] * 5, [{"prompt": "p", "completion": "yes"}] * 2
    settings = flags(model=tiny_model, max_length=LENGTH, batch_size=1, max_steps=6, logging_steps=1, eval_steps=2)
    some, every = tiny.write_rows(tmp_path / "some.jsonl", long + short), tiny.write_rows(tmp_path / "all.jsonl", long)

    other = tiny.write_rows(tmp_path / "other.jsonl", [*long, {"prompt": "q", "completion": "no"}])
    result = cli("train", *settings, *flags(data=some, eval_data=other, output_dir=tmp_path / "run"))
    assert result.returncode == 0
    assert len(re.findall("5 rows skipped: nothing to supervise within max_length", result.stderr)) == 2
    losses, held_out = (tiny.losses(tmp_path / "run", key) for key in ("loss", "eval_loss"))
    assert len(losses) == 6 and held_out and all(0 < loss < math.inf for loss in losses + held_out)
    assert all(weight.isfinite().all() for weight in tiny.final_weights(tmp_path / "run").values())

    for data, eval_data in ((every, some), (some, every)):
        refused = cli("train", *settings, *flags(data=data, eval_data=eval_data, output_dir=tmp_path / "refused"))
        assert refused.returncode == 2 and "Raise max_length" in refused.stderr
        assert not tiny.checkpoint_names(tmp_path / "refused")


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_packed_row_may_be_longer_than_the_models_positions(tmp_path, fast_path):
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = tiny.write_model(tmp_path / "model", "gpt2", max_position_embeddings=128, **dropout)
    documents = [list(text * 10) for text in (b"first piece", b"second", b"and a third")]
    row = {"input_ids": [token for one in documents for token in one], "seq_lengths": [len(one) for one in documents]}
    onward.train(model=model, data=[row], fast_path=fast_path, precision="fp32", output_dir=tmp_path / "run")
    expected = stock_loss(AutoModelForCausalLM.from_pretrained(model), documents).item()
    assert tiny.losses(tmp_path / "run") == pytest.approx([expected], rel=1e-5)
