"""The schema, as YAML keys and as flags."""

import subprocess
import sys

import pytest

from onward.cli.main import COMMANDS
from onward.errors import InputError
from onward.settings.compatibility import CONFLICTS
from onward.settings.foreign import FOREIGN_KEYS
from onward.settings.load import load_settings
from onward.settings.schema import Settings
from onward.settings.units import parse_duration
from onward.train import job as job_module


@pytest.fixture
def from_yaml(tmp_path):
    def load(text, **overrides):
        (tmp_path / "job.yaml").write_text(f"model: m\ndata: d\n{text}")
        return load_settings(tmp_path / "job.yaml", overrides)

    return load


@pytest.fixture
def from_flags(cli, monkeypatch):
    seen = []
    monkeypatch.setattr(job_module, "run_job", lambda settings, *_, **__: seen.append(settings))

    def load(*flags):
        result = cli("train", "--model", "m", "--data", "d", *flags)
        assert result.returncode == 0, result.stderr
        return seen.pop()

    return load


def test_numbers_that_yaml_reads_as_text_are_numbers(from_yaml):
    settings = from_yaml("learning_rate: 2e-5\nmax_train_tokens: 50e9\nwarmup_steps: 1e-1\nseed:\n")
    assert (settings.learning_rate, settings.max_train_tokens, settings.warmup_steps) == (2e-5, 50 * 10**9, 0.1)


def test_a_flag_wins_and_replaces_the_files_length(from_yaml):
    settings = from_yaml("seed: 1\nnum_train_epochs: 3\n", seed="2", max_steps="5")
    assert (settings.seed, settings.max_steps, settings.num_train_epochs) == (2, 5, None)


def test_flags_in_every_spelling(from_flags):
    settings = from_flags(
        "--max_steps", "3", "--from-scratch", "--compile", "false", "--fast-path", "--data=e", "--save-steps", "epoch"
    )
    assert (settings.max_steps, settings.from_scratch, settings.compile, settings.fast_path) == (3, True, False, True)
    assert ([entry.path for entry in settings.data], settings.save_steps) == (["d", "e"], "epoch")


def test_a_switch_that_stands_alone_does_not_swallow_the_config(from_flags, tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 7\n")
    settings = from_flags("--from-scratch", tmp_path / "job.yaml")
    assert (settings.from_scratch, settings.seed) == (True, 7)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("lerning_rate: 1", "Did you mean learning_rate"),
        ("sequence_len: 9", "max_length"),
        ("bf16: true", "precision"),
        ("batch_size: 0", "batch_size cannot be 0"),
        ("batch_size: true", "write a number"),
        ("learning_rate: .nan", "learning_rate"),
        ("save_steps: 2.5", "whole number of steps"),
        ("time_limit: 90", "3h50m"),
        ("max_steps: 1\nnum_train_epochs: 1", "alternatives"),
        ("seed: 1\nseed: 2", "line 4: seed is set twice"),
        ("lora_alpha: 8", "no effect without lora_rank"),
        ("allow_changes: max_step", "Did you mean max_steps"),
        ("report_to: mlflow", "tensorboard"),
        ("seed: [", "not valid YAML"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("seed: &a [*a]", "aliases"),
        ("#" * 2**20, "1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_config_names_its_cause(from_yaml, text, named):
    with pytest.raises(InputError, match=named):
        from_yaml(text)


@pytest.mark.parametrize("conflict", CONFLICTS, ids=lambda conflict: f"{conflict.key}-{conflict.other_key}")
def test_every_row_of_the_table_of_conflicts_is_refused_with_its_remedy(conflict):
    values = {"model": "m", "data": "d", conflict.key: conflict.values[0], conflict.other_key: conflict.other_values[0]}
    with pytest.raises(InputError) as refusal:
        load_settings(None, values)
    assert refusal.value.remedy == conflict.remedy


def test_no_key_of_another_trainer_hides_one_of_ours():
    assert not FOREIGN_KEYS.keys() & Settings.model_fields.keys()


def test_durations():
    assert [parse_duration(text) for text in ("3h50m", "90s", "1.5 H", "1d 10min")] == [13800, 90, 5400, 87000]


def test_help_imports_no_torch():
    script = f"""
import contextlib, sys
from onward.cli.main import main
for command in [[], *([name] for name in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit("torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("Usage: onward") == len(COMMANDS) + 1
    assert all(f"--{key.replace('_', '-')} " in result.stdout for key in Settings.model_fields)


def test_the_shell_completes_commands_flags_and_choices(cli, monkeypatch):
    monkeypatch.setenv("_ONWARD_COMPLETE", "bash_complete")
    for words, completion in (
        ("tr", "train"),
        ("train --lr-s", "--lr-scheduler-type"),
        ("train --optimizer m", "muon"),
    ):
        monkeypatch.setenv("COMP_WORDS", f"onward {words}")
        monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
        assert cli().stdout.split() == [f"plain,{completion}"]
