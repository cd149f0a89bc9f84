import functools
import os
import signal

import pytest

from support import SHARED, null_gpu, tiny

# Two test workers and their child processes share the cores; spinning thread pools would slow them all.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Under nohup, or in a background job, every child process would go on ignoring these.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def hub_is_reachable():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except Exception:
        return False
    return True


def pytest_configure(config):
    """`device: auto` would move the whole suite to a GPU, so only `-m gpu` sees one."""
    if config.option.markexpr != "gpu" and not null_gpu.is_loaded():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("the public sample files in ../shared are absent")
    if item.get_closest_marker("hub") and not hub_is_reachable():
        pytest.skip("the Hugging Face Hub cannot be reached")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a CUDA device, and `-m gpu` or `make check-gpu`")


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["ONWARD_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, which saves the seconds that importing torch takes."""
    from subprocess import CompletedProcess

    from onward.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as leaving:
            main([str(argument) for argument in arguments])
        return CompletedProcess(arguments, leaving.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tied Llama with dropout. Tests must not change it."""
    return tiny.write_model(tmp_path_factory.mktemp("tiny-model"), attention_dropout=0.1, tie_word_embeddings=True)


@pytest.fixture
def job(tiny_model, tmp_path):
    """The settings of a run of 8 steps, 2 epochs, with several micro-batches a step."""
    data = tiny.write_rows(tmp_path / "sums.jsonl", tiny.sum_rows(22))
    return {
        "model": tiny_model,
        "data": data,
        "batch_size": 6,
        "max_steps": 8,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "micro_batch_tokens": 80,
    }


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The folder of the default loop, run without a stop."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    from support import loop

    loop.train(folder)
    return folder


@pytest.fixture
def ends_the_same(uninterrupted):
    def check(folder, other=uninterrupted):
        assert tiny.last_state(folder) == tiny.last_state(other)
        assert tiny.history(folder) == tiny.history(other)
        rows = [(run / "training_log.csv").read_text().splitlines() for run in (folder, other)]
        assert [row.split(",")[:3] for row in rows[0]] == [row.split(",")[:3] for row in rows[1]]

    return check


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than training a tiny model."""
    from onward.train import results

    monkeypatch.setattr(results, "write_report", lambda *arguments, **options: [])


# Nothing here divides by 2 or 3, so every shard is uneven.
ODD = {"vocab_size": 259, "hidden_size": 35, "intermediate_size": 47, "head_dim": 8, "tie_word_embeddings": True}


@pytest.fixture(scope="session")
def odd_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("odd"), "mistral", **ODD)


@pytest.fixture(scope="session")
def odd_model_with_dropout(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("odd-dropout"), "mistral", **ODD, attention_dropout=0.1)


@pytest.fixture(scope="session")
def short_job(odd_model_with_dropout, tmp_path_factory):
    """4 steps over an epoch's end, with several micro-batches a step on up to 3 ranks."""
    return {
        "model": odd_model_with_dropout,
        "data": tiny.write_rows(tmp_path_factory.mktemp("sums") / "sums.jsonl", tiny.sum_rows(25)),
        "batch_size": 10,
        "max_steps": 4,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "precision": "fp32",
        "device": "cpu",
        "compile": False,
        "micro_batch_tokens": 60,
    }


@pytest.fixture(scope="session")
def grpo(tmp_path_factory):
    from support.grpo import write_job

    return write_job(tmp_path_factory.mktemp("grpo"))


@pytest.fixture
def classify_job(tmp_path):
    """The settings of a tiny encoder, with dropout, on texts whose letters give their class."""
    import torch
    from transformers import AutoModel

    from onward.data.tokenizer import byte_tokenizer

    torch.manual_seed(0)
    AutoModel.from_config(tiny.tiny_config("bert")).save_pretrained(tmp_path / "encoder")
    byte_tokenizer().save_pretrained(tmp_path / "encoder")
    rows = [{"text": "ab"[number % 2] * (4 + number % 13), "label": "xy"[number % 2]} for number in range(40)]
    return {
        "model": tmp_path / "encoder",
        "data": tiny.write_rows(tmp_path / "letters.jsonl", rows),
        "task": "classify",
        "batch_size": 6,
        "max_steps": 8,
        "learning_rate": 1e-2,
        "micro_batch_tokens": 48,
    }
