import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from onward.distributed.world import World
from onward.engine.examples import IGNORED, Example
from onward.recipe.build import assemble
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.schema import Settings
from onward.tasks import TASKS
from support import tiny

PAD = 7


@pytest.fixture
def train_state_and_batch():
    """A tiny model in the engine's own objects, and a batch in which the pad token also stands as a real one."""

    def make(model_type="llama", config=None, fast=True, lengths=(9, 5, 12), recomputed_blocks=0, **settings):
        settings = Settings(model="unused", data="unused", **settings)
        torch.manual_seed(0)
        auto = AutoModelForCausalLM if settings.task == "lm" else AutoModelForSequenceClassification
        model = auto.from_config(tiny.tiny_config(model_type, **{"pad_token_id": PAD} | (config or {})))
        fast = fast and settings.task == "lm"  # the planner never gives a classifier the fast path
        choices = RuntimeConfig("cpu", "fp32", fast, False, "single", 1024, 1024, recomputed_blocks, "system", True)
        train_state = assemble(model, [], TASKS[settings.task](settings), choices, World(), torch.device("cpu"))
        with torch.no_grad():  # LoRA's second matrices and the padding row start at zero, which would hide faults
            for weight in train_state.weights.masters.values():
                weight.add_(torch.randn_like(weight), alpha=0.05)
        examples = []
        for length in lengths:
            tokens = np.random.default_rng(length).integers(10, 256, length)
            tokens[1] = PAD
            labels = np.append(IGNORED, tokens[1:]) if settings.task == "lm" else np.array([length % 2])
            examples.append(Example(tokens, labels, (length,)))
        return train_state, train_state.objective.collate(examples)

    return make
