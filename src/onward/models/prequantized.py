"""Models whose files hold bitsandbytes' 4-bit weights. They are the frozen base of QLoRA just as they are."""

from typing import Any

import torch
from torch import nn

from onward import compat
from onward.errors import InputError, import_extra

_CLASSIFIER_HEADS = ("score", "classifier")
_FP32_SCALE_BYTES = 4 / 64 - 1 / 64  # for each weight, beyond the scales of double quantization


def stored_quantization(config: Any) -> dict[str, Any] | None:
    """None for any other kind of quantization too."""
    stored = getattr(config, "quantization_config", None)
    is_served = isinstance(stored, dict) and stored.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return stored if is_served and stored.get("load_in_4bit") else None  # type: ignore[union-attr]


def prepare_config(config: Any, dtype: torch.dtype) -> None:
    """transformers goes by the model's own config, whatever options it is given."""
    import_extra("bitsandbytes", "qlora", "A model in 4 bits")
    stored = config.quantization_config
    stored["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    if skipped := stored.get("llm_int8_skip_modules"):  # such a list replaces the default, which spares any head
        stored["llm_int8_skip_modules"] = [*skipped, *_CLASSIFIER_HEADS]


def refuse_quantized_head(model: Any, name: str) -> None:
    if hasattr(model.get_output_embeddings(), "quant_state"):
        raise InputError(
            f"The output layer of {name} is in 4 bits.", "Use its unquantized original, with load_in_4bit."
        )


def bytes_beyond_nf4(skeleton: Any, blocks: list[nn.Module], dtype: torch.dtype) -> int:
    """What the blocks take beyond onward's own quantization: layers that were left whole, and scales in fp32."""
    if (stored := stored_quantization(skeleton.config)) is None:
        return 0
    inside = {module for block in blocks for module in block.modules()}
    scales = 0 if stored.get("bnb_4bit_use_double_quant") else _FP32_SCALE_BYTES
    extra = 0.0
    for name, module in skeleton.named_modules():
        if module in inside and isinstance(module, nn.Linear):
            is_quantized = compat.should_convert_module(name, stored.get("llm_int8_skip_modules"))
            extra += module.weight.numel() * (scales if is_quantized else dtype.itemsize - 1 / 2)
    return round(extra)
