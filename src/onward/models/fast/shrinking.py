"""A small random model of a large one's config, with every kind of block that the large one has."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from onward.models.fast.architectures import NotServed
from onward.models.loading import ModelSpec, config_parts, transformer_blocks

VOCABULARY = 96

_MOST_WEIGHTS = 40_000_000
_HEADS = 4
_EXPERTS = 4
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")
# Each replaces a value that the config has. Caps shrink too, so that small scores still meet them.
_SMALLER = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "intermediate_size": 48,
    "n_inner": 32,
    "ffn_dim": 48,
    "num_attention_heads": _HEADS,
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), _EXPERTS),
    **dict.fromkeys(_CHOSEN_EXPERTS, 2),
    "n_group": 2,
    "topk_group": 1,
    "router_aux_loss_coef": 1.0,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_SMALLER_TOWER = {"num_hidden_layers": 1, "depth": 1, "encoder_layers": 1, "intermediate_size": 8}


def shrunken(model_spec: ModelSpec, skeleton: Any) -> ModelSpec:
    """`skeleton` is the large model. Heads keep their size, since that chooses the attention's kernel."""
    kinds = [_kind(block) for block in transformer_blocks(skeleton)]
    lists = list(_per_layer(model_spec.config.get_text_config(), len(kinds)).values())
    lists = [list(map(str, values)) for values in lists if len(set(map(str, values))) <= 3]
    described = [(kind, *(values[place] for values in lists)) for place, kind in enumerate(kinds)]
    firsts = sorted({described.index(one) for one in described})
    firsts = firsts if len(firsts) > 1 else list(range(min(2, len(kinds))))
    # Where a rule gives a block its kind, and not a list, the blocks before it have to stay too.
    for layers in (firsts, range(max(firsts, default=0) + 1)):
        config = _with_layers(model_spec.config, layers, len(kinds))
        small = dataclasses.replace(model_spec, config=config, loads_towers=False)
        model = small.skeleton()
        if sum(weight.numel() for weight in model.parameters()) > _MOST_WEIGHTS:
            break
        if set(kinds) <= {_kind(block) for block in transformer_blocks(model)}:
            return small
    raise NotServed("the model cannot be made small enough for the fast path's check")


def with_every_expert_chosen(small: ModelSpec) -> ModelSpec:
    """In 16 bits, rounding sends a few tokens to other experts, which would drown a comparison in chance."""
    config = copy.deepcopy(small.config)
    _replace(config.get_text_config(), dict.fromkeys(_CHOSEN_EXPERTS, _EXPERTS) | {"topk_group": 2})
    return dataclasses.replace(small, config=config)


def random_model(small: ModelSpec, window: int) -> Any:
    """From the host's generator. `window` replaces a sliding window, so that short documents still meet it."""
    config = copy.deepcopy(small.config)
    _replace(config.get_text_config(), {"sliding_window": window})
    model = dataclasses.replace(small, config=config).random(attn_implementation="eager")
    for weight in model.parameters():
        # New norms, biases and gates do nothing, and would hide a kernel that ignores them.
        if weight.is_floating_point() and (weight.dim() == 1 or weight.min() == weight.max()):
            weight.data += 0.1 * torch.randn_like(weight)
    for module in model.modules():
        # Gemma 4 does not scale its scores, and leaves that to its norms. At 1 they would magnify every rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
            module.q_norm.weight.data *= len(module.q_norm.weight) ** -0.5
        # A new recurrence forgets within a token or two, which would hide a state that leaks or is lost.
        if isinstance(rates := getattr(module, "A_log", None), nn.Parameter):
            rates.data.uniform_(-5, -2)
    return model.eval()


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Its classes and their switches."""
    return tuple(
        (type(module), *((key, value) for key, value in vars(module).items() if isinstance(value, bool | str)))
        for module in {type(module): module for module in block.modules()}.values()
    )


def _per_layer(text: Any, layers: int) -> dict[str, Sequence[Any]]:
    lists = {key: value for key, value in vars(text).items() if isinstance(value, list | tuple)}
    return {key: values for key, values in lists.items() if len(values) == layers and "token" not in key}


def _with_layers(config: Any, layers: Sequence[int], total: int) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    own_values = {int(place): values for place, values in (text.to_dict().get("per_layer_config") or {}).items()}
    if own_values:
        text.per_layer_config = None
    for key, values in _per_layer(text, total).items():
        setattr(text, key, type(values)(values[place] for place in layers))  # type: ignore[call-arg]
    if sharing := getattr(text, "num_kv_shared_layers", None):  # the last ones
        text.num_kv_shared_layers = sum(place >= total - sharing for place in layers)
    heads, width = text.num_attention_heads, text.hidden_size
    head_size = getattr(text, "head_dim", None) or width // heads
    # A width that is not that of all heads together is free.
    shares_linear_keys = getattr(text, "linear_num_key_heads", 0) < getattr(text, "linear_num_value_heads", 0)
    _replace(text, {"linear_num_key_heads": 1 if shares_linear_keys else 2, "linear_num_value_heads": 2})
    smaller = _SMALLER | {"hidden_size": _HEADS * head_size if width == heads * head_size else min(width, 128)}

    def sizes(key_heads: int | None) -> dict[str, Any]:
        return smaller | {"num_key_value_heads": 2 if (key_heads or heads) < heads else _HEADS}

    _replace(text, sizes(getattr(text, "num_key_value_heads", None)) | {"num_hidden_layers": len(layers)})
    text.initializer_range = text.hidden_size**-0.5
    if own_values:
        kept = {new: own_values[old] for new, old in enumerate(layers) if old in own_values}
        text.per_layer_config = {
            place: {key: sizes(own.get("num_key_value_heads")).get(key, value) for key, value in own.items()}
            for place, own in kept.items()
        }
    for tower in config_parts(config)[1:] if text is not config else ():
        if tower is not text:  # it is made before it is left out
            _replace(tower, _SMALLER_TOWER)
    return config


def _replace(config: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if earlier := getattr(config, key, None):
            is_per_layer = isinstance(earlier, list) and "token" not in key
            with contextlib.suppress(AttributeError, NotImplementedError):  # a property, which follows from the others
                setattr(config, key, [value] * len(earlier) if is_per_layer else value)
