import functools
import os
import signal

import pytest

from support import SHARED, tiny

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("the public sample files in ../shared are absent")
    if item.get_closest_marker("hub") and not hub_is_reachable():
        pytest.skip("the Hugging Face Hub cannot be reached")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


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
    """The settings of a run of 8 steps, 2 epochs, with several passes a step."""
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
