"""Writes the run folders of the present format version: PYTHONPATH=tests python tests/project/write_stored_runs.py"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from onward.audit.hooks import AuditHooks
from onward.logs.writers import FORMAT_VERSION
from support import tiny

JOB = {"model": "model", "data": "rows.jsonl", "batch_size": 4, "max_steps": 4, "learning_rate": 1e-2}
JOB |= {"precision": "fp32", "micro_batch_tokens": 60, "memory_budget": "2GiB", "save_total_limit": 1}
RUNS = {
    "complete": ({}, None),
    "within-a-step": ({}, (2, 1)),
    "lora": ({"lora_rank": 2}, (2, 0)),
    "sharded": ({"nproc_per_node": 2, "parallel": "fsdp", "micro_batch_tokens": 1}, (2, 1)),
}


def train(folder, settings, stop_at=None):
    steering = AuditHooks(folder, stop_at).as_variables() if stop_at else {}
    command = ["python", "-m", "onward", "train", *tiny.flags(**settings, output_dir=folder)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    code = subprocess.run(command, env=os.environ | steering | {"PATH": path}).returncode
    assert code == (75 if stop_at else 0)


def main():
    target = Path(__file__).absolute().with_name("stored_runs") / f"format-{FORMAT_VERSION}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        tiny.write_model(Path("model"), tie_word_embeddings=True, **sizes)
        tiny.write_rows(Path("rows.jsonl"), tiny.sum_rows(12))
        expected = {}
        for name, (extra, stop_at) in RUNS.items():
            train(name, JOB | extra, stop_at)
            settings = JOB | {key: value for key, value in extra.items() if key == "lora_rank"}
            train("uninterrupted", settings)
            expected[name] = {"settings": settings, "losses": tiny.losses("uninterrupted")}
            shutil.rmtree("uninterrupted")
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.copytree(".", target, ignore=shutil.ignore_patterns(".lock", "report.html"))


if __name__ == "__main__":
    main()
