"""LoRA adapters, through peft."""

import math
import warnings
from collections.abc import Sequence, Set
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from onward.errors import InputError
from onward.models import lora_targets
from onward.models.adapter import Adapter
from onward.models.kinds import ModelKind
from onward.models.lora_targets import FUSED_PAIR, Targets, shortest_names
from onward.models.token_rows import TokenRows
from onward.models.wrappers import left_out_towers
from onward.settings.schema import Settings

_VARIANTS = ("use_dora", "use_rslora")


def whole_modules(settings: Settings, new_weights: Sequence[str]) -> list[str]:
    """Those that train whole. A weight that began at random must be among them, or the adapter would not hold it."""
    return sorted({*settings.lora_modules_to_save, *(key.rpartition(".")[0] for key in new_weights)})


def add_lora(
    model: Any,
    kind: ModelKind,
    settings: Settings,
    new_weights: Sequence[str] = (),
    trained: Sequence[str] | None = None,
    earlier: Adapter | None = None,
    token_rows: TokenRows | None = None,
    frozen: Set[nn.Parameter] = frozenset(),
) -> Any:
    """Changes `model` in place, and returns peft's wrapper, whose names the checkpoints use.

    `trained` names the parameters of a stored run, whose adapters are made again where they were.
    `earlier` is the adapter that goes on training: the new one has room for it, and its `load_into` fills that.
    """
    lora_targets.check_names(model, settings)
    whole, names = whole_modules(settings, new_weights), lora_targets.every_module_name(model)
    hides_names = bool(left_out_towers(model) or lora_targets.fused_experts(model))
    if trained:
        targets = lora_targets.stored_targets(model, settings, trained)
    else:
        targets = lora_targets.new_targets(model, settings, whole, frozen)
    if earlier:
        values = _changes_to(earlier, model, settings, whole, targets)
    else:
        values = _shape(settings, whole) | _on_experts(model, targets.experts, settings)
        values["target_modules"] = shortest_names(targets.layers, names)
        values["fan_in_fan_out"] = any(isinstance(module, Conv1D) for module in model.modules())
    if token_rows:
        values["trainable_token_indices"] = {layer: list(ids) for layer, ids in token_rows.items()}
    present = {**(earlier.config if earlier else {}), **values}
    if has_experts := bool(present.get("target_parameters")):
        _refuse_dora_on_experts(present)
        values["lora_dropout"] = 0.0  # peft has none for them, and would refuse it for the whole adapter
    adapted = earlier.add_to(model, kind, **values) if earlier else _add_new(model, kind, values)
    layers = adapted_layers(model)
    if has_experts and settings.lora_dropout:
        for layer in layers.values():
            layer.lora_dropout["default"] = nn.Dropout(settings.lora_dropout)
    if hides_names:  # peft has shortened the names, to ones that may match more when the adapter is loaded
        adapted.peft_config["default"].target_modules = set(shortest_names(layers.keys(), names))
    return adapted


def adapted_layers(model: Any) -> dict[str, Any]:
    return {name: one for name, one in model.named_modules() if _has_lora(one) and not hasattr(one, "parameter_name")}


def adapted_experts(model: Any) -> list[Any]:
    return [module for module in model.modules() if _has_lora(module) and hasattr(module, "parameter_name")]


def _has_lora(module: nn.Module) -> bool:
    return "lora_A" in dict(module.named_children())


def _add_new(model: Any, kind: ModelKind, values: dict[str, Any]) -> Any:
    from peft import LoraConfig, get_peft_model

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")
            return get_peft_model(model, LoraConfig(task_type=kind.peft_task_type, **values))
    except (ValueError, TypeError) as error:
        raise InputError(f"peft cannot adapt this model: {str(error)[:300]}", "Check lora_target_modules.") from None


def _shape(settings: Settings, whole: Sequence[str]) -> dict[str, Any]:
    """A variant that is not set is left unsaid, so that an earlier adapter keeps its own."""
    return {
        "r": settings.lora_rank,
        "lora_alpha": _whole_if_possible(settings.lora_scale_alpha),
        "lora_dropout": settings.lora_dropout,
        "modules_to_save": list(whole) or None,
        **{key: True for key in _VARIANTS if getattr(settings, key)},
    }


def _on_experts(model: Any, experts: Set[str], settings: Settings, earlier: Adapter | None = None) -> dict[str, Any]:
    """Where two projections are one matrix, it gets the rank of both at the same scale, as peft would give it."""
    if not experts:
        return {}
    before = earlier.config if earlier else {}
    pairs = sorted({".".join(name.split(".")[-2:]) for name in experts if name.endswith(f".{FUSED_PAIR}")})
    growth = math.sqrt(2) if settings.use_rslora or before.get("use_rslora") else 2
    alpha = _whole_if_possible(growth * settings.lora_scale_alpha)
    return {
        "target_parameters": shortest_names(experts, (name for name, _ in model.named_parameters()), parts=2),
        "rank_pattern": dict.fromkeys(pairs, 2 * settings.lora_rank) | (before.get("rank_pattern") or {}),
        "alpha_pattern": dict.fromkeys(pairs, alpha) | (before.get("alpha_pattern") or {}),
    }


def _changes_to(
    earlier: Adapter, model: Any, settings: Settings, whole: Sequence[str], targets: Targets
) -> dict[str, Any]:
    changes = _shape(settings, sorted({*whole, *(earlier.config.get("modules_to_save") or ())}))
    if not settings.lora_target_modules:
        return changes
    of_experts = lora_targets.holders_of(lora_targets.fused_experts(model))
    layers = targets.layers | (earlier.layers.intersection(name for name, _ in model.named_modules()) - of_experts)
    changes |= dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    changes["target_modules"] = shortest_names(layers, lora_targets.every_module_name(model))
    if earlier.config.get("target_parameters"):  # one more on the same experts would rename its tensors
        return changes
    return changes | _on_experts(model, targets.experts, settings, earlier)


def _refuse_dora_on_experts(config: dict[str, Any]) -> None:
    if config.get("use_dora"):
        raise InputError(
            "use_dora: peft has no DoRA for fused experts.",
            "Leave it out, or name other layers in lora_target_modules, such as q_proj, k_proj, v_proj and o_proj.",
        )


def _whole_if_possible(number: float) -> Any:
    return int(number) if number.is_integer() else number
