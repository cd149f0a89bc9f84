"""LoRA adapters, through peft."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from onward.errors import InputError
from onward.models.adapter import Adapter
from onward.models.kinds import ModelKind
from onward.models.loading import text_decoder
from onward.models.token_rows import TokenRows
from onward.settings.schema import Settings

# Their fused kernels read out_proj's weight past an adapter, so peft refuses one there.
_STATE_SPACE_MODELS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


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
) -> Any:
    """Changes `model` in place, and returns peft's wrapper, whose names the checkpoints use.

    `trained` names the parameters of a stored run, whose adapters are made again where they were.
    `earlier` is the adapter that goes on training: the new one has room for it, and its `load_into` fills that.
    """
    from peft import LoraConfig, get_peft_model

    names = [name for name, _ in model.named_modules()]
    for key in ("lora_target_modules", "lora_modules_to_save"):
        for wanted in getattr(settings, key):
            if wanted != "all-linear" and not any(f".{name}".endswith(f".{wanted}") for name in names):
                known = ", ".join(sorted({name.rpartition(".")[2] for name in _linear_layers(model, ())}))
                raise InputError(f"{key}: the model has no module {wanted}.", f"Its linear layers are: {known}.")
    whole = whole_modules(settings, new_weights)
    rows = {layer: list(ids) for layer, ids in token_rows.items()} if token_rows else None
    if earlier:
        changes = _changes_to(earlier, model, settings, whole)
        return earlier.add_to(model, kind, **changes, **({"trainable_token_indices": rows} if rows else {}))
    config = LoraConfig(
        task_type=kind.peft_task_type,
        r=settings.lora_rank,
        lora_alpha=_whole_if_possible(settings.lora_scale_alpha),
        lora_dropout=settings.lora_dropout,
        target_modules=_shortest_names(_adapted_in(trained) if trained else _targets(model, settings, whole), names),
        modules_to_save=whole or None,
        trainable_token_indices=rows,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")
            return get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"peft cannot adapt this model: {str(error)[:300]}", "Check lora_target_modules.") from None


def _changes_to(earlier: Adapter, model: Any, settings: Settings, whole: Sequence[str]) -> dict[str, Any]:
    whole = sorted({*whole, *(earlier.config.get("modules_to_save") or ())})
    changes = {
        "r": settings.lora_rank,
        "lora_alpha": _whole_if_possible(settings.lora_scale_alpha),
        "lora_dropout": settings.lora_dropout,
        "modules_to_save": whole or None,
    }
    if not settings.lora_target_modules:
        return changes
    names = [name for name, _ in model.named_modules()]
    layers = _targets(model, settings, whole) | earlier.layers.intersection(names)
    selection = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    return changes | selection | {"target_modules": _shortest_names(layers, names)}


def _targets(model: Any, settings: Settings, whole: Sequence[str]) -> set[str]:
    wanted = settings.lora_target_modules or ("all-linear",)
    named = {name for name, _ in model.named_modules() if f".{name}".endswith(tuple(f".{one}" for one in wanted))}
    return named.union(_linear_layers(model, whole) if "all-linear" in wanted else ())


def _adapted_in(trained: Sequence[str]) -> set[str]:
    return {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in trained if ".lora_" in name}


def _whole_if_possible(number: float) -> Any:
    return int(number) if number.is_integer() else number


def _linear_layers(model: Any, whole: Sequence[str]) -> list[str]:
    inside = set(text_decoder(model).modules())
    return [
        name
        for name, module in model.named_modules()
        if module in inside
        and _is_plain_product(module)
        and not (name.endswith(".out_proj") and model.config.model_type in _STATE_SPACE_MODELS)
        and not any(f".{other}." in f".{name}." for other in whole)
    ]


def _is_plain_product(module: nn.Module) -> bool:
    """Some routers and grouped layers derive from Linear, but return what an adapter's output cannot be added to."""
    is_special = any(word in type(module).__name__ for word in ("Router", "Grouped"))
    return isinstance(module, nn.Linear | Conv1D) and not is_special


def _shortest_names(layers: set[str], all_names: list[str]) -> list[str]:
    """`q_proj` in place of every block's own, where that matches no other module."""
    short = {name.rpartition(".")[2] for name in layers}
    matched = {name for name in all_names if name.rpartition(".")[2] in short}
    return sorted(short if matched == layers else layers)
