"""Kernel launches and waits for the device in one step, counted on the null GPU.

    python benchmarks/launches.py dense lora stock      # under the null GPU's wrapper: see docs/benchmarks.md

The model has Qwen2.5-0.5B's shape, with 24 layers. A step has 16 examples, with lengths like GSM8K's. With experts,
each MLP is divided into 16, of which a token meets 4, and the router's loss is on. Every other setting is the default.
A launch is a kernel, a copy or a memset. The first two steps, which compile and make the optimizer's state,
are left out.
"""

import argparse
import collections
import ctypes
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

from onward import console
from onward.generation.decoder import ModelDecoder
from onward.generation.interface import Request, Sampling
from onward.models.loading import ModelSpec
from onward.settings.load import load_settings
from onward.train.job import open_job

QWEN = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
ROUTED = {"num_experts_per_tok": 4, "output_router_logits": True}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 304, **ROUTED}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 16, "intermediate_size": 304, **ROUTED}
JOBS: dict[str, dict[str, Any]] = {
    "dense": {},
    "lora": {"lora_rank": 16},
    "dense-uncompiled": {"compile": False},
    "lora-uncompiled": {"lora_rank": 16, "compile": False},
    "stock": {"fast_path": False},
    "experts": {"config": EXPERTS},
    "experts-lora": {"config": EXPERTS, "lora_rank": 16},
    "experts-stock": {"config": EXPERTS, "fast_path": False},
    "gpt-oss": {"config": GPT_OSS},
    "gpt-oss-lora": {"config": GPT_OSS, "lora_rank": 16},
}
EXAMPLES = 16


class Step(NamedTuple):
    tokens: int
    launches: int
    waits_within: int  # before the step's last backward pass has been queued
    waits_at_end: int
    host_seconds: float


def count(name: str) -> int:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}").value


def write_job(folder: Path, steps: int, config: dict[str, Any]) -> dict[str, Any]:
    AutoConfig.for_model(**{"model_type": "qwen2"} | QWEN | config).save_pretrained(folder / "model")
    save_file({"unused": torch.zeros(1)}, folder / "model/model.safetensors")
    generator = np.random.default_rng(0)
    with open(folder / "rows.jsonl", "w") as file:
        for length in generator.lognormal(np.log(180), 0.35, EXAMPLES * steps).astype(int):
            ids, prompt = generator.integers(5, 30000, length).tolist(), int(0.45 * length)
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    return {"model": folder / "model", "data": folder / "rows.jsonl", "output_dir": folder / "run"}


def made_on_the_device(model_spec: ModelSpec, dtype: torch.dtype, **_: Any) -> tuple[Any, list[str]]:
    with torch.device("cuda"):
        return model_spec.random(dtype), []


def steps_of(trainer: Any) -> Iterator[Step]:
    """From one update's end to the next one's, so that the loop's logging counts too."""
    totals: collections.Counter[str] = collections.Counter()
    launches, waits, began = count("launches"), count("syncs"), time.process_time()
    for micro in trainer.loop.micro_batches():
        if not totals:
            waits_at_start = count("syncs")
        trainer.accumulate(micro)
        totals["tokens"] += micro.batch.batch.tokens
        if micro.last:
            within = count("syncs") - waits_at_start
            trainer.update(micro.step)
            at_end = count("syncs") - waits - within
            yield Step(totals.pop("tokens"), count("launches") - launches, within, at_end, time.process_time() - began)
            launches, waits, began = count("launches"), count("syncs"), time.process_time()


def measure(settings: dict[str, Any], steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(ModelSpec, "without_adapter", made_on_the_device):
        given = dict(settings)
        given |= write_job(Path(folder), steps + 3, given.pop("config", {}))
        with console.silenced(), open_job(load_settings(None, given), time.monotonic()) as job:
            taken = steps_of(job.trainer)
            counted = [next(taken) for _ in range(steps + 2)][2:]
            taken.close()
    columns = zip(*counted, strict=True)
    return {name: round(statistics.median(column), 3) for name, column in zip(Step._fields, columns, strict=True)}


def per_decoded_token() -> dict[str, float]:
    """Greedy, for 16 prompts: the difference between replies of 4 tokens and of 12, in which the prompts cancel."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **QWEN), dtype=torch.bfloat16).eval()
    prompts = np.random.default_rng(0).integers(5, 30000, (EXAMPLES, 80))
    ids = torch.tensor(prompts, device="cuda")
    decoders = {
        "onward": lambda most: ModelDecoder(model).generate(list(map(Request, prompts)), Sampling(most)),
        # Every read from the null GPU gives 0, which `generate` would take for the end.
        "generate": lambda most: generate_exactly(model, ids, most),
    }
    figures = {}
    for name, decode in decoders.items():
        counts = []
        for most in (4, 4, 12):
            before = count("launches")
            decode(most)
            counts.append(count("launches") - before)
        figures[name] = (counts[2] - counts[1]) / 8
    return figures


def generate_exactly(model: Any, ids: torch.Tensor, tokens: int) -> None:
    goes_on = mock.patch.object(type(model), "_has_unfinished_sequences", side_effect=[True] * tokens + [False])
    with goes_on, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=[*JOBS, "decode"])
    parser.add_argument("--steps", type=int, default=3, help="of which each figure is the median")
    options = parser.parse_args()
    for name in options.jobs:
        figures = per_decoded_token() if name == "decode" else measure(JOBS[name], options.steps)
        print(json.dumps({"job": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
