"""The schema, as YAML keys and as flags."""

import subprocess
import sys
from pathlib import Path

import pytest

from onward.cli.main import COMMANDS
from onward.errors import InputError
from onward.settings.foreign import FOREIGN_KEYS
from onward.settings.load import load_settings
from onward.settings.schema import ResolvedSettings, Settings
from onward.settings.units import parse_duration, parse_size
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
        ("eval_data:\n- &a {path: a}\n- {<<: *a, name: b, name: c}", "line 5: name is set twice"),
        ("eos_token: [SEP]", "put quotes around"),
        ("memory_budget: 3,5GiB", "size with its unit"),
        ("memory_budget: 16", "size with its unit"),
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


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("gradient_method: zo\nprecision: bf16", "precision: fp32"),
        ("gradient_method: fmad\nprecision: fp16", "precision: fp32"),
        ("gradient_method: fmad\nparallel: fsdp", "parallel: ddp"),
        ("gradient_method: zo\ncompile: true", "compile: false"),
        ("gradient_method: zo\nload_in_4bit: true\nlora_rank: 2", "gradient_method: bp"),
        ("precision: pure_bf16\noptimizer: muon", "precision: bf16"),
        ("parallel: fsdp\noptimizer: muon", "optimizer: adamw"),
        ("parallel: fsdp\nprecision: fp16", "bf16 or fp32"),
        ("parallel: fsdp\ndevice: mps", "one rank"),
        ("from_scratch: true\nload_in_4bit: true", "Leave out one"),
        ("compile: true\nfast_path: false", "compile: auto"),
    ],
)
def test_settings_that_conflict_are_refused_with_a_remedy(from_yaml, text, remedy):
    with pytest.raises(InputError, match="does not go with") as refusal:
        from_yaml(text)
    assert remedy in str(refusal.value)


def test_all_of_a_configs_faults_come_at_once(from_yaml):
    text = "lerning_rate: 1\nseed: x\nmax_steps: 1\nnum_train_epochs: 1\ntask: distill\ntop_k: 3\nreport_to: aim"
    with pytest.raises(InputError) as refusal:
        from_yaml(text)
    named = ("lerning_rate", "seed", "report_to", "alternatives", "teacher_model", "top_k")
    lines = str(refusal.value).splitlines()
    assert len(lines) == len(named) and all(any(word in line for line in lines) for word in named)


def test_a_bad_value_does_not_make_faults_of_the_keys_that_need_it(from_yaml):
    with pytest.raises(InputError) as refusal:
        from_yaml("lora_rank: many\nlora_alpha: 8\ntask: dpoo\nbeta: 0.2")
    assert [line.split()[1] for line in str(refusal.value).splitlines()] == ["task", "lora_rank"]


@pytest.mark.parametrize(
    "name", ["no", "On", "n", "1e5", "007", "0x1F", "1.10", "2024_01", "2024-01-05", "12:30", "+5", ".inf", "=", "42"]
)
def test_a_name_stays_as_it_was_typed(from_yaml, name):
    settings = from_yaml(
        f"run_name: {name}\noutput_dir: {name}\nmodel_revision: {name}\ntext_field:\n- {name}\n"
        f"eval_data:\n- {name}\n- path: e\n  split: {name}\n"
    )
    names = [settings.run_name, settings.output_dir, settings.model_revision, settings.text_field]
    assert [*names, settings.eval_data[0].path, settings.eval_data[1].split] == [name] * 6


def test_a_name_may_be_tagged_as_text(from_yaml):
    assert from_yaml("run_name: !!str null").run_name == "null"


def test_folded_text_is_joined_by_spaces(from_yaml):
    assert from_yaml("system_prompt: >\n  Be\n  brief.\n\n  Go.\n").system_prompt == "Be brief.\nGo.\n"


def test_a_template_gets_switches_and_numbers_but_dates_as_text(from_yaml):
    settings = from_yaml("chat_template_kwargs: {think: no, n: 3, heat: .5, date: 2024-01-05, id: 007, say: 'no'}")
    expected = {"think": False, "n": 3, "heat": 0.5, "date": "2024-01-05", "id": "007", "say": "no"}
    assert settings.model_dump(mode="json")["chat_template_kwargs"] == expected


def test_entries_can_share_keys_and_text_can_span_lines(from_yaml):
    settings = from_yaml(
        "eval_data:\n- &a {path: a, split: dev}\n- {<<: *a, path: b}\nsystem_prompt: |\n  Be\n  brief\n"
    )
    assert [(entry.path, entry.split) for entry in settings.eval_data] == [("a", "dev"), ("b", "dev")]
    assert (settings.system_prompt, type(settings.system_prompt)) == ("Be\nbrief\n", str)


@pytest.mark.parametrize("key", ["output_dir", "resume_from_checkpoint"])
def test_a_folder_is_read_as_a_shell_would(from_yaml, monkeypatch, key):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("JOB", "7")
    typed = {"~/a": "/home/me/a", "$HOME/a-${JOB}": "/home/me/a-7", "a/~b/us$d": "a/~b/us$d"}
    assert {path: getattr(from_yaml(f"{key}: {path}"), key) for path in typed} == typed


@pytest.mark.parametrize("path", ["$UNSET/a", "runs/job-${UNSET}", "runs/job_$UNSET", "$EMPTY/a", "~no-such-user/a"])
def test_a_folder_with_a_variable_that_has_no_value_is_refused(from_yaml, monkeypatch, path):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(InputError, match="has no value here"):
        from_yaml(f"output_dir: {path}")


@pytest.mark.parametrize("address", ["s3://bucket/run", Path("gs://bucket/run"), "hf:me/model", "git+ssh://host/a"])
def test_an_address_is_not_a_folder(from_yaml, address):
    with pytest.raises(InputError, match="not an address"):
        from_yaml("", output_dir=address)


def test_resolved_settings_have_their_defaults_and_their_own_type(from_yaml):
    resolved = from_yaml("lora_rank: 4").resolved(512)
    assert isinstance(resolved, ResolvedSettings)
    assert (resolved.max_length, resolved.learning_rate, resolved.lora_alpha, resolved.batch_size) == (512, 2e-4, 8, 16)
    assert list(resolved.model_dump()) == list(Settings.model_fields)


def test_variables_are_expanded_in_the_paths_of_inputs_but_not_in_a_prompt(from_yaml, monkeypatch):
    monkeypatch.setenv("WORK", "/scratch")
    settings = from_yaml("eval_data: $WORK/a b.txt\nchat_template: ${WORK}/t.jinja\nsystem_prompt: $WORK/prompt")
    paths = (settings.eval_data[0].path, settings.chat_template, settings.system_prompt)
    assert paths == ("/scratch/a b.txt", "/scratch/t.jinja", "/scratch/prompt")
    assert from_yaml("system_prompt: Files are in $WORK/a.").system_prompt == "Files are in $WORK/a."
    with pytest.raises(InputError, match="write the path out"):
        from_yaml("", model="$WORK/model")


def test_sizes():
    assert [parse_size(text) for text in ("1.5GiB", "4Gi", "2 gb", "500M")] == [3 * 2**29, 2**32, 2 * 10**9, 5 * 10**8]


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
