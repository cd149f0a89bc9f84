"""The job that the doctor trains: a shallow Llama from random weights, on random tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

STEPS = 10
KILLED_AFTER = 4  # steps
UNTIMED_STEPS = 2

_HEAD_SIZE = 64
_HELD_OUT = 4


@dataclass(frozen=True)
class SmallJob:
    width: int
    gate_width: int
    layers: int
    vocabulary: int
    batch_size: int
    lengths: tuple[int, int]  # the shortest and the longest example

    @property
    def flops_per_token(self) -> int:
        """Of the products with weights, forward and backward. A quarter of the heads have keys and values."""
        block = self.width * (2 * self.width + 2 * self.width // 4 + 3 * self.gate_width)
        return 6 * (self.layers * block + self.vocabulary * self.width)

    def write(self, folder: Path, model_type: str = "llama", **config: Any) -> dict[str, Any]:
        """Writes the model's config and the data, and gives the settings. What they leave out is onward's default."""
        config |= {
            "model_type": model_type,
            "hidden_size": self.width,
            "intermediate_size": self.gate_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // _HEAD_SIZE,
            "num_key_value_heads": self.width // _HEAD_SIZE // 4,
            "head_dim": _HEAD_SIZE,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": True,
        }
        model = folder / model_type
        model.mkdir()
        (model / "config.json").write_text(json.dumps(config))
        generator = np.random.default_rng(0)
        for name, count in (("train", STEPS * self.batch_size), ("held_out", _HELD_OUT)):
            lengths = generator.integers(*self.lengths, count, endpoint=True)
            rows = ({"input_ids": generator.integers(self.vocabulary, size=length).tolist()} for length in lengths)
            (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return {
            "model": model,
            "from_scratch": True,
            "data": folder / "train.jsonl",
            "eval_data": folder / "held_out.jsonl",
            "batch_size": self.batch_size,
            "max_steps": STEPS,
            "learning_rate": 1e-4,
        }


# A GPU needs a real model's width to be kept busy. Two layers of it make checkpoints of 1.3 GB.
_FOR_CUDA = SmallJob(width=2048, gate_width=5632, layers=2, vocabulary=8192, batch_size=48, lengths=(60, 600))
_FOR_OTHERS = SmallJob(width=512, gate_width=1408, layers=2, vocabulary=4096, batch_size=8, lengths=(40, 200))


def small_job(device: str) -> SmallJob:
    return _FOR_CUDA if device == "cuda" else _FOR_OTHERS
