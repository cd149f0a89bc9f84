"""Every file here sets `pytestmark = pytest.mark.null_gpu`. Reads from the device give zeros, so assert no values."""

import gc
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import onward
from support import null_gpu, tiny


@pytest.fixture(autouse=True)
def empty_gpu(no_report):
    if not null_gpu.is_loaded():
        pytest.skip("the null GPU is not loaded: run `make test-cuda-path`")
    yield
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def gpu_job(tmp_path):
    """Makes the settings of a tiny job of 3 steps, with evaluation. `config` changes the model's config."""

    def make(model_type="llama", config=None, rows=None, **settings):
        return {
            "model": tiny.write_model(tmp_path / "model", model_type, **config or {}),
            "data": tiny.write_rows(tmp_path / "rows.jsonl", rows or tiny.sum_rows(40)),
            "batch_size": 6,
            "max_steps": 3,
            "micro_batch_tokens": 120,
            "eval_fraction": 0.1,
            "output_dir": tmp_path / "run",
        } | settings

    return make


@pytest.fixture
def whole_life(cli, tmp_path):
    """Trains, evaluates, stops, resumes and exports a job, and gives its plan."""

    def live(settings):
        stopped, complete = (onward.train(**settings, stop_at_step=2) for _ in range(2))
        assert (stopped.status, stopped.step, complete.status) == ("stopped", 2, "complete")
        assert {"eval_loss", "eval_reward"} & set(tiny.history(complete.output_dir)[-1])
        assert list(complete.final_dir.glob("*.safetensors"))
        exported = cli("export", complete.output_dir, "--to", tmp_path / "exported")
        assert exported.returncode == 0, exported.stderr
        plan = tiny.record(complete.output_dir)["plan"]
        assert plan["rounding"]["device"] == "cuda"
        return plan

    return live


@pytest.fixture
def full_size_job(tmp_path, monkeypatch):
    """Makes the settings of a job on a model of any size, whose weights exist only as addresses on the device."""
    from transformers import AutoConfig

    from onward.models.loading import ModelSpec

    def on_the_device(spec, dtype, **options):
        with torch.device("cuda"):
            return spec.random(dtype), []

    def make(model_type, config, lengths, **settings):
        """`lengths` are those of the examples, whose second halves are supervised."""
        monkeypatch.setattr(ModelSpec, "without_adapter", on_the_device)
        AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path / "model")
        save_file({"unused": torch.zeros(1)}, tmp_path / "model/model.safetensors")
        generator = np.random.default_rng(0)
        with (tmp_path / "ids.jsonl").open("w") as file:
            for length in lengths:
                ids = generator.integers(5, config["vocab_size"], length).tolist()
                print(json.dumps({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]}), file=file)
        return {"model": tmp_path / "model", "data": tmp_path / "ids.jsonl", "output_dir": tmp_path / "run"} | settings

    return make
