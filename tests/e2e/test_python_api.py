"""`onward.train` and `onward.read_run`."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import onward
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


def process_state():
    return (
        [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled(), torch.get_default_dtype()),
        (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        transformers.logging.get_verbosity(),
        os.getcwd(),
    )


def test_it_leaves_the_process_as_it_found_it(job, tmp_path):
    with torch.no_grad():
        before = process_state()
        assert onward.train(**job, output_dir=tmp_path / "run").status == "complete"
        assert process_state() == before


def test_a_loaded_model_is_refused_with_the_way_round(job, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    with pytest.raises(onward.InputError, match="save_pretrained"):
        onward.train(**job | {"model": model}, output_dir=tmp_path / "run")
