"""Gemma 4 on the fast path: wide heads, keys that later layers share, and an input for each layer."""

import gc

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from models.test_shared_prefixes import check_gradient, nested_examples
from onward.generation import packed_check
from onward.models.fast import parity_check
from onward.models.kinds import CAUSAL_LM
from onward.models.loading import ModelSpec, transformer_blocks
from onward.models.sharing.split import ByPrefixes
from support import tiny

# As the larger models have it: nothing shared between layers, and one product for a global layer's keys and values.
LARGE = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}


def gemma4(**changes):
    torch.manual_seed(0)
    config = tiny.tiny_config("gemma4_text", initializer_range=0.15, **tiny.GEMMA4 | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" in name:  # the model does not scale its scores, so the queries' norm has to
            torch.nn.init.uniform_(weight, 0.5, 1.5).data.mul_(len(weight) ** -0.5 if "q_norm" in name else 1)
    return model


@pytest.mark.parametrize(
    ("changes", "split", "recomputed"),
    [
        ({"global_head_dim": 512}, ByPrefixes(999, 0), 0),
        ({}, ByPrefixes(70, 64), 7),
        ({}, ByPrefixes(70, 64), 3),  # one layer that lends its keys runs again, and the other does not
        (LARGE | {"num_global_key_value_heads": 1}, ByPrefixes(70, 64), 7),
    ],
)
def test_every_tensor_gets_the_stock_gradient(changes, split, recomputed):
    check_gradient(gemma4(**changes), nested_examples(), split, recomputed)


def test_shared_keys_do_not_outlive_their_micro_batch():
    """A recomputed block holds the keys' store, and the keys hold the block's graph."""

    def graphs():
        gc.collect()
        return sum(type(one) is torch.Tensor and one.grad_fn is not None for one in gc.get_objects())

    before = graphs()
    check_gradient(gemma4(), nested_examples(), ByPrefixes(999, 0), recompute=7)
    assert graphs() == before


def test_a_model_of_full_size_is_checked_with_every_kind_of_its_layers():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=35, num_kv_shared_layers=20, num_key_value_heads=1)
    model_spec = ModelSpec(None, config, CAUSAL_LM)
    layers = [block.self_attn for block in transformer_blocks(parity_check.small_model(model_spec).skeleton())]
    kinds = {(layer.head_dim, layer.is_kv_shared_layer) for layer in layers}
    assert len(layers) <= 6 and kinds == {(256, False), (256, True), (512, False), (512, True)}
    assert parity_check.relative_error(model_spec) < parity_check.TOLERANCE / 5
    assert packed_check.serves(config, 100)
