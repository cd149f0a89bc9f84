"""`onward train`, from settings to `final/`."""

import csv
import functools
import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState

import onward
from onward.train import job as job_module
from onward.train.grad_scaler import LossScaler
from support import SHARED, tiny
from support.tiny import flags


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"lora_rank": 4, "lora_dropout": 0.1},
        {"optimizer": "muon"},
        {"optimizer": "sgd", "fast_path": False, "activation_checkpointing": "full"},
    ],
    ids=str,
)
def test_the_same_command_after_a_stop_ends_on_the_uninterrupted_bits(cli, job, tmp_path, extra):
    settings = flags(**job | extra, eval_fraction=0.1, logging_steps=2)
    assert cli("train", *settings, "--output-dir", tmp_path / "a").returncode == 0
    command = ("train", *settings, "--output-dir", tmp_path / "b", "--stop-at-step", 3)
    assert [cli(*command).returncode, cli(*command).returncode] == [75, 0]
    assert tiny.last_state(tmp_path / "b") == tiny.last_state(tmp_path / "a")
    assert json.dumps(tiny.history(tmp_path / "b")) == json.dumps(tiny.history(tmp_path / "a"))
    again = cli(*command)
    assert again.returncode == 0 and "is complete" in again.stderr


def test_a_model_overfitted_on_four_rows_answers_and_stops(tmp_path):
    """The end token is learnt. Tied weights stay tied in the export."""
    model = tiny.write_model(tmp_path / "model", tie_word_embeddings=True)
    rows = [{"prompt": word, "completion": word[::-1]} for word in ("one", "two", "three", "four")]
    result = onward.train(
        model=model, data=rows, max_steps=80, learning_rate=1e-2, precision="fp32", output_dir=tmp_path / "run"
    )
    trained, tokenizer = (
        AutoModelForCausalLM.from_pretrained(result.final_dir),
        AutoTokenizer.from_pretrained(result.final_dir),
    )
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    for row in rows:
        output = trained.generate(**tokenizer(row["prompt"] + "\n", return_tensors="pt"), max_new_tokens=20)
        assert tokenizer.decode(output[0]) == f"{row['prompt']}\n{row['completion']}{tokenizer.eos_token}"


def stock_steps(folder, rows, optimizer, steps, clip):
    """Full-batch training with transformers and torch alone."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer, logged = optimizer(groups, lr=0.01), []
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    for _ in range(steps):
        each = [model(**{key: torch.tensor([value]) for key, value in row.items()}).loss for row in rows]
        loss = sum(one * count for one, count in zip(each, counts, strict=True)) / sum(counts)
        loss.backward()
        logged.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()))
        optimizer.step()
        optimizer.zero_grad()
    return model, logged


def token_rows(targets):
    generator = torch.Generator().manual_seed(1)
    ids = [torch.randint(0, 256, (count + 3,), generator=generator).tolist() for count in targets]
    return [{"input_ids": row, "labels": [-100] * 3 + row[3:]} for row in ids]


@pytest.mark.parametrize(
    ("name", "optimizer", "pass_tokens"),
    [("sgd", torch.optim.SGD, 1), ("sgd", torch.optim.SGD, 250), ("adamw", torch.optim.AdamW, 4000)],
)
def test_steps_equal_those_of_one_stock_batch_however_they_are_split(tmp_path, name, optimizer, pass_tokens):
    """Examples of 1 to 200 targets, in micro-batches of one, of a few, and of all."""
    folder, rows = tiny.write_model(tmp_path / "model"), token_rows([1, 200, 7, 30, 2, 120, 64, 15])
    expected, logged = stock_steps(folder, rows, optimizer, steps=3, clip=0.2)
    onward.train(
        model=folder,
        data=rows,
        batch_size=8,
        max_steps=3,
        optimizer=name,
        learning_rate=0.01,
        weight_decay=0.1,
        max_grad_norm=0.2,
        lr_scheduler_type="constant",
        warmup_steps=0,
        precision="fp32",
        micro_batch_tokens=pass_tokens,
        output_dir=tmp_path / "run",
    )
    assert logged[0][1] > 0.2
    assert tiny.losses(tmp_path / "run") == pytest.approx([loss for loss, _ in logged], rel=1e-5)
    assert tiny.losses(tmp_path / "run", "grad_norm") == pytest.approx([norm for _, norm in logged], rel=1e-4)
    for key, weight in tiny.final_weights(tmp_path / "run").items():
        torch.testing.assert_close(weight, expected.state_dict()[key], atol=1e-6 if name == "sgd" else 3e-4, rtol=0)


def test_an_epochs_short_last_step_has_the_same_loss_and_norm(tmp_path):
    """Five like examples in steps of two."""
    onward.train(
        model=tiny.write_model(tmp_path / "model"),
        data=token_rows([9]) * 5,
        batch_size=2,
        learning_rate=0,
        micro_batch_tokens=1,
        precision="fp32",
        output_dir=tmp_path / "run",
    )
    for key in ("loss", "grad_norm"):
        values = tiny.losses(tmp_path / "run", key)
        assert values == pytest.approx([values[0]] * 3, rel=1e-6)


def test_the_logs_are_trainers_kind_and_count_real_tokens_only(job, tmp_path):
    """The total is a hand count, across evaluations and a resume."""
    rows, run = tiny.sum_rows(22), tmp_path / "run"
    settings = job | {
        "eval_data": tiny.write_rows(tmp_path / "held-out.jsonl", tiny.sum_rows(30)[22:]),
        "eval_steps": "epoch",
        "logging_steps": 4,
        "warmup_steps": 2,
        "output_dir": run,
    }
    assert onward.train(**settings, stop_at_step=3).status == "stopped"
    onward.train(**settings)
    state = TrainerState.load_from_json(run / "trainer_state.json")
    entries = [entry for entry in state.log_history if "loss" in entry]
    tokens = sum(len(row["prompt"]) + len(row["completion"]) + 2 for row in rows)
    supervised = sum(len(row["completion"]) + 1 for row in rows)
    assert [(e["step"], e["epoch"], e["total_tokens"], e["supervised_tokens"]) for e in entries] == [
        (4, 1, tokens, supervised),
        (8, 2, 2 * tokens, 2 * supervised),
    ]
    assert entries[0]["learning_rate"] == pytest.approx(1e-2 * (1 + math.cos(math.pi / 6)) / 2)
    assert [entry["step"] for entry in state.log_history if "eval_loss" in entry] == [0, 4, 8]
    assert (state.global_step, state.max_steps, state.best_global_step) == (8, 8, 8)
    table = list(csv.DictReader((run / "training_log.csv").open()))
    assert [(int(row["training_tokens"]), float(row["training_loss"])) for row in table] == [
        (e["total_tokens"], e["loss"]) for e in entries
    ]
    assert 0 < float(table[0]["walltime"]) < float(table[1]["walltime"]) == float(table[1]["gputime"])
    assert (run / "report.html").is_file()


@pytest.mark.shared
def test_the_logs_have_the_keys_of_the_reference_records(job, tmp_path):
    onward.train(**job | {"max_steps": 1}, output_dir=tmp_path / "run")
    ours, theirs = (
        json.loads((folder / "trainer_state.json").read_text()) for folder in (tmp_path / "run", SHARED / "reference")
    )
    assert ours.keys() == theirs.keys()
    assert ours["log_history"][0].keys() == {*theirs["log_history"][0], "supervised_tokens", "computed_tokens"}
    headers = (
        path.read_text().splitlines()[0]
        for path in (tmp_path / "run/training_log.csv", SHARED / "reference/pretraining_log.csv")
    )
    assert len(set(headers)) == 1


@pytest.mark.parametrize(("length", "steps"), [({}, 4), ({"num_train_epochs": 1.5}, 6), ({"max_train_tokens": 1}, 1)])
def test_a_runs_length_in_epochs_or_tokens(job, tmp_path, length, steps):
    assert onward.train(**job | {"max_steps": None} | length, output_dir=tmp_path / "run").step == steps


def test_a_token_budget_ends_with_the_step_that_reaches_it(job, tmp_path):
    onward.train(**job | {"max_steps": None}, max_train_tokens=1200, output_dir=tmp_path / "run")
    *_, before, last = tiny.losses(tmp_path / "run", "total_tokens")
    assert before < 1200 <= last


def test_evaluation_equals_the_stock_loss_and_leaves_the_weights_as_they_would_be(job, tmp_path):
    rows = token_rows([4, 40, 11])
    onward.train(**job, output_dir=tmp_path / "plain")
    result = onward.train(**job, eval_data=rows, eval_steps=1, save_steps=1, output_dir=tmp_path / "watched")
    assert tiny.last_state(tmp_path / "plain") == tiny.last_state(tmp_path / "watched")
    assert result.eval_loss == pytest.approx(stock_loss(result.final_dir, rows), rel=1e-5)


def stock_loss(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder)
    sums = [
        model(**{k: torch.tensor([v]) for k, v in row.items()}).loss.item() * (len(row["labels"]) - 3) for row in rows
    ]
    return sum(sums) / sum(len(row["labels"]) - 3 for row in rows)


def test_activation_checkpointing_keeps_the_bits(job, tmp_path):
    for share in ("none", 0.5, "full"):
        onward.train(**job, activation_checkpointing=share, output_dir=tmp_path / str(share))
    assert tiny.last_state(tmp_path / "none") == tiny.last_state(tmp_path / "0.5") == tiny.last_state(tmp_path / "full")


def poisoned_model(folder, token):
    """Any example with that token has a loss of NaN."""
    model = AutoModelForCausalLM.from_pretrained(tiny.write_model(folder))
    model.model.embed_tokens.weight.data[token] = torch.inf
    model.save_pretrained(folder)
    return folder


def test_a_step_that_is_not_finite_is_skipped_and_logged(cli, tmp_path):
    data = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, last]} for last in (4, 5, 6)] + [{"input_ids": [1, 99, 3, 4]}]
    )
    result = cli(
        "train",
        *flags(
            model=poisoned_model(tmp_path / "model", 99),
            data=data,
            batch_size=1,
            precision="fp32",
            output_dir=tmp_path / "run",
        ),
    )
    assert result.returncode == 0 and "not finite" in result.stderr
    assert [(math.isnan(entry["loss"]), entry.get("skipped_steps")) for entry in tiny.history(tmp_path / "run")].count(
        (True, 1)
    ) == 1
    weights = tiny.final_weights(tmp_path / "run")
    weights["model.embed_tokens.weight"][99] = 0
    assert all(weight.isfinite().all() for weight in weights.values())


def test_several_such_steps_end_the_run_with_the_last_good_checkpoint(cli, job, tmp_path):
    settings = job | {
        "learning_rate": 1e30,
        "optimizer": "sgd",
        "max_steps": 20,
        "warmup_steps": 0,
        "output_dir": tmp_path / "run",
    }
    result = cli("train", *flags(**settings, save_steps=1, save_total_limit=1))
    assert result.returncode == 1 and "5 steps in a row" in result.stderr and "Traceback" not in result.stderr
    last_good = max(entry["step"] for entry in tiny.history(tmp_path / "run") if "skipped_steps" not in entry)
    assert tiny.checkpoint_names(tmp_path / "run") == [f"step-{last_good:08d}"]
    assert tiny.record(tmp_path / "run")["status"] == "failed"


def test_fp16_backs_off_more_often_than_faults_may_and_then_learns(job, tmp_path, monkeypatch):
    monkeypatch.setattr(job_module, "LossScaler", functools.partial(LossScaler, fp16_scale=2.0**26))
    onward.train(
        **job | {"precision": "fp16", "max_steps": 24, "lr_scheduler_type": "constant"}, output_dir=tmp_path / "run"
    )
    assert sum(tiny.losses(tmp_path / "run", "loss_scale_backoffs")) > 5
    assert tiny.losses(tmp_path / "run")[-1] < tiny.losses(tmp_path / "run")[0] - 1


BAD_INPUT = {
    "unknown key": (["--learning-rat", "1"], "learning_rate"),
    "Trainer's key": (["--per_device_train_batch_size", "1"], "batch_size"),
    "missing file": (["--eval-data", "absent.jsonl"], "absent.jsonl"),
    "missing model": (["--model", "./absent"], "./absent"),
    "no weights": (["--model", "bare"], "from_scratch"),
    "broken row": (["--eval-data", "broken.jsonl"], "line 2"),
    "unknown token": (["--eval-data", "large.jsonl"], "9999"),
    "nothing to supervise": (["--max-length", "3"], "max_length"),
    "foreign folder": (["--output-dir", "bare", "--overwrite-output-dir"], "config.json"),
    "unknown metric": (["--metric-for-best-model", "f1"], "eval_f1"),
    "unknown layer": (["--lora-rank", "2", "--lora-target-modules", "query"], "q_proj"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_exits_2_before_the_first_step(cli, job, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    tiny.tiny_config().save_pretrained("bare")
    (tmp_path / "broken.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1,\n')
    (tmp_path / "large.jsonl").write_text('{"input_ids": [1, 9999]}\n')
    arguments, named = BAD_INPUT[case]
    result = cli("train", *flags(**job, tokenizer="bytes", output_dir="run"), *arguments)
    assert result.returncode == 2 and named in result.stderr
    assert not (tmp_path / "run").exists() and (tmp_path / "bare/config.json").exists()


def test_a_run_of_one_step_is_not_spent_on_warming_up(job, tmp_path):
    onward.train(**job | {"max_steps": 1, "learning_rate": 1e-3, "warmup_steps": 0.03}, output_dir=tmp_path / "run")
    assert tiny.losses(tmp_path / "run", "learning_rate") == [1e-3]


def test_a_run_that_diverged_says_so_at_its_end(cli, job, tmp_path):
    wild = job | {"max_steps": 12, "learning_rate": 30, "max_grad_norm": 0}
    result = cli("train", *flags(**wild, output_dir=tmp_path / "run"))
    assert result.returncode == 0 and "stayed up" in result.stderr and "peak of 30" in result.stderr
