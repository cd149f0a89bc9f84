"""What holds for every trainer's config: no key is lost, no file is harmed, and `onward train` points here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

OLD = {
    "base_model": "own/base",
    "datasets": [{"path": "own/rows", "type": "alpaca", "ds_type": "json"}],
    "micro_batch_size": 2,
    "learning_rate": 2e-5,
    "adapter": "lora",
    "lora_r": 8,
    "load_in_8bit": True,
    "flash_attention": True,
    "special_tokens": {"pad_token": "<pad>"},
    "hub_token": "hf_secret",
    "wandb_name": None,
    "use_galore": False,
}


def test_every_old_key_is_named_and_no_secret_is_copied(attempt):
    assert attempt(OLD).returncode == 0
    text = Path("new.yaml").read_text()
    assert {*OLD, "ds_type", "pad_token"} <= set(re.findall(r"\w+", text)) and "hf_secret" not in text
    assert yaml.safe_load(text)["learning_rate"] == 2e-5


def test_text_stays_text(converted):
    name = "no: #1\n[é😀]"
    settings = converted(OLD | {"wandb_name": name, "wandb_x\nseed: 1": 1, "output_dir": "no"})
    assert (settings.run_name, settings.seed, settings.output_dir) == (name, 42, "no")


def test_it_replaces_only_its_own_untouched_file(attempt, converted):
    assert converted(OLD).batch_size == 2 and converted(OLD, "--gpus", 2).batch_size == 4
    edited = Path("new.yaml").read_text().replace("batch_size: 4", "batch_size: 5")
    Path("new.yaml").write_text(edited)
    assert attempt(OLD).returncode == 2 and Path("new.yaml").read_text() == edited


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: m\ndata: d", "onward's own"),
        ("num_machines: 1", "none of the keys"),
        ("base_model: [", "not valid YAML"),
        ("base_model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("base_model: &a [*a]", "aliases"),
        ("base_model: m\nmicro_batch_size: two", "micro_batch_size: It should be a number"),
    ],
)
def test_a_file_that_is_no_such_config_is_refused(refusal, text, cause):
    assert cause in refusal(text)


def test_no_value_of_a_wrong_kind_gives_a_traceback(attempt):
    for key in OLD:
        for value in (-1, "x", [["x"]], {"x": 1}):
            assert attempt(OLD | {key: value}).returncode in (0, 2)


@pytest.mark.parametrize(
    ("name", "old", "peer"),
    [
        ("a.yaml", OLD, "Axolotl"),
        ("a.yaml", {"model_name_or_path": "m", "stage": "sft", "dataset": "d"}, "LLaMA-Factory"),
        ("a.yaml", {"model_name_or_path": "m", "dataset_name": "d"}, "TRL"),
        ("a.json", '{"per_device_train_batch_size": 2, "learning_rate": 1e-05}', "Trainer"),
    ],
)
def test_train_names_the_command(attempt, cli, name, old, peer):
    attempt(old, name=name)
    result = cli("train", name)
    cause, remedy = result.stderr.splitlines()
    assert result.returncode == 2 and cause.endswith(f"config of {peer}.")
    assert cli(*remedy.partition(": onward ")[2].split()).returncode == 0


def test_it_needs_no_torch(attempt):
    attempt(OLD)
    script = """
import contextlib, sys
from onward.cli.main import main
with contextlib.suppress(SystemExit):
    main(["convert", "old.yaml", "--to", "other.yaml"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0 and Path("other.yaml").exists()
