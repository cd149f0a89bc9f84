"""Tiny checkpoints that hold a text decoder beside a vision tower, laid out as the published ones are."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from onward.data.tokenizer import byte_tokenizer
from support.tiny import SIZES

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 28, "patch_size": 14}
GATED_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
CONFIGS = {
    "qwen3_5": {"text_config": SIZES | GATED_DELTA, "vision_config": QWEN_VISION | {"num_position_embeddings": 16}},
    "mistral3": {
        "text_config": SIZES | {"model_type": "mistral", "head_dim": 8},
        "vision_config": VISION | PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
}
OTHER_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "added_tokens.json",
)


def write_wrapper(folder, model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(CONFIGS[model_type])))
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.randn(4, 4)}, path, {"format": "pt"})  # no class reads it
    for name in OTHER_FILES:
        (folder / name).write_text("{}")
    return folder
