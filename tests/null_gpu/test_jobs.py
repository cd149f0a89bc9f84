"""Each kind of job trains, evaluates, stops, resumes and exports. A new feature adds a line to JOBS."""

import pytest
import torch

from support import tiny

pytestmark = pytest.mark.null_gpu

CLASSES = [{"text": row["prompt"], "label": "ab"[number % 2]} for number, row in enumerate(tiny.sum_rows(40))]

# The arguments of the fixture `gpu_job`.
JOBS = {
    "default": {},
    "fp16": {"precision": "fp16"},
    "fp32": {"precision": "fp32"},
    "dropout": {"config": {"attention_dropout": 0.1}},
    "recomputed": {"activation_checkpointing": "full"},
    "stock path": {"fast_path": False},
    "from scratch": {"from_scratch": True},
    "not deterministic": {"deterministic": False},
    "lora": {"lora_rank": 8, "lora_dropout": 0.1},
    "qlora": {"lora_rank": 8, "load_in_4bit": True, "config": {"hidden_size": 64, "intermediate_size": 128}},
    "classify": {"task": "classify", "rows": CLASSES},
    "classify with lora": {"task": "classify", "rows": CLASSES, "lora_rank": 4},
    "zo": {"gradient_method": "zo"},
    "fmad": {"gradient_method": "fmad"},
    "muon": {"optimizer": "muon"},
    "8-bit moments": {"optimizer": "adamw_8bit"},
    "pure bf16 with 8-bit moments": {"optimizer": "adamw_8bit", "precision": "pure_bf16"},
    "gemma 2": {"model_type": "gemma2", "config": {"head_dim": 8}},
    "gpt-2": {"model_type": "gpt2"},
    "mixtral": {"model_type": "mixtral", "config": {"output_router_logits": True}},
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_evaluates_stops_resumes_and_exports(name, gpu_job, whole_life):
    plan = whole_life(gpu_job(**JOBS[name]))
    if name == "default":
        has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
        assert plan["rounding"]["fast_path"] and plan["rounding"]["precision"] == ("bf16" if has_bf16 else "fp16")
