"""`onward.train` and `onward.read_run`."""

import csv
import ctypes
import logging
import os
import platform
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import utils as hub_utils
from transformers.models.llama import modeling_llama

import onward
from onward.settings.load import load_settings
from onward.train.job import open_job
from support import tiny


def test_rows_a_dataset_and_a_file_give_the_same_run(job, tmp_path):
    from datasets import Dataset

    rows = tiny.sum_rows(22)
    for name, data in {"file": job["data"], "rows": rows, "dataset": Dataset.from_list(rows)}.items():
        result = onward.train(**job | {"data": data, "max_steps": 2}, output_dir=tmp_path / name)
        assert (result.status, result.step, result.loss) == ("complete", 2, tiny.losses(tmp_path / "file")[-1])
        assert tiny.last_state(result.output_dir) == tiny.last_state(tmp_path / "file")


def test_it_works_off_the_main_thread(job, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        stopped, complete = (
            pool.submit(onward.train, **job, stop_at_step=3, output_dir=tmp_path / "run").result() for _ in range(2)
        )
    assert (stopped.status, stopped.step, stopped.final_dir) == ("stopped", 3, None)
    assert (complete.status, complete.step, complete.final_dir) == ("complete", 8, tmp_path / "run/final")
    (log,) = onward.read_run(complete.output_dir)
    assert list(log.curve("loss").values) == tiny.losses(complete.output_dir)
    assert [(record["step"], record["loss"]) for record in log.records()] == list(
        enumerate(log.curve("loss").values, 1)
    )


# Where a trainer might patch a library's code.
OWNERS = (
    modeling_llama,
    modeling_llama.LlamaAttention,
    modeling_llama.LlamaRMSNorm,
    transformers.modeling_utils,
    torch.nn.Module,
    torch.nn.functional,
)


def process_state():
    loggers = logging.root.manager.loggerDict.items()
    return {
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "kernels": (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "environment": dict(os.environ),
        "loggers": {name: (one.level, one.disabled) for name, one in loggers if getattr(one, "level", 0)},
        "progress bars": (transformers.logging.is_progress_bar_enabled(), hub_utils.are_progress_bars_disabled()),
        "cell limit": csv.field_size_limit(),
        "malloc": maps_large_blocks(),
        "folder": os.getcwd(),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        **{
            f"{owner.__name__}.{name}": code for owner in OWNERS for name, code in vars(owner).items() if callable(code)
        },
    }


def maps_large_blocks():
    """glibc does by default, and marks them in the word before the block. While a job runs, it does not."""
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(ctypes.c_size_t(2**32))  # larger than any free block, and never touched
    is_mapped = block and bool(ctypes.c_size_t.from_address(block - 8).value & 2)
    libc.free(ctypes.c_void_p(block))
    return is_mapped


def check_that_nothing_leaks(settings):
    """For a new process, since an earlier job in this one would have left the same traces."""
    # What the libraries do to each other at their first use is not onward's doing.
    import peft  # noqa: F401

    transformers.AutoModelForCausalLM.from_config(tiny.tiny_config())
    train = onward.train
    hub_utils.disable_progress_bars()
    transformers.logging.set_verbosity_info()
    with torch.no_grad():
        before = process_state()
        assert train(**settings).status == "complete"
        after = process_state()
    changed = {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}
    assert not changed, changed


def test_it_leaves_the_process_as_it_found_it(job, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("prompt,completion\n1 + 1,is 2\n2 + 2,is 4\n")
    changes = {"model": str(job["model"]), "data": str(table), "output_dir": str(tmp_path / "run")}
    settings = job | changes | {"lora_rank": 2, "precision": "bf16", "max_steps": 1}
    program = f"import runpy; runpy.run_path({__file__!r})['check_that_nothing_leaks']({settings!r})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_trained_model_generates_as_the_saved_one_does(job, tmp_path):
    settings = job | {"max_steps": 2, "activation_checkpointing": "full", "output_dir": tmp_path / "run"}
    with open_job(load_settings(None, settings), 0) as opened:
        assert opened.plan.choices.fast_path
        opened.trainer.train()
        opened.finish()
    trained = opened.train_state.objective.model.eval()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(torch.tensor([list(b"1 + 2")]), **options) for model in (trained, saved))
    torch.testing.assert_close(ours.logits, theirs.logits)


def test_a_loaded_model_is_refused_with_the_way_round(job, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    with pytest.raises(onward.InputError, match="save_pretrained"):
        onward.train(**job | {"model": model}, output_dir=tmp_path / "run")
