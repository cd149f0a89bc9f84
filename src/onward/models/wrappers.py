"""Models that wrap a text decoder together with towers for images or sound. Text never reaches the towers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from onward import compat

DECODER_NAMES = ("language_model", "text_model")  # under which a wrapper holds its text decoder

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")
# On text alone, these let a token see the later ones, do not predict the next token, or do not run at all.
# fmt: off
_NOT_FOR_TEXT = (
    "blip", "blip-2", "diffusion_gemma", "evolla", "instructblip", "instructblipvideo", "kosmos-2",
    "kyutai_speech_to_text", "molmo2", "paligemma", "pi0", "pi05", "qwen2_5_omni", "qwen3_omni_moe", "shieldgemma2",
    "voxtral_realtime",
)
# fmt: on
# These call on a tower even for text, so theirs are loaded and frozen.
_NEED_TOWERS = ("granite4_vision", "nemotron_h_omni", "qwen2_audio")


def wrapper_auto_class(config: Any) -> str | None:
    """The name of the auto class that makes the model of these files, where AutoModelForCausalLM does not."""
    if config.is_encoder_decoder or config.model_type in _NOT_FOR_TEXT:
        return None
    name = next((name for name in _AUTO_CLASSES if compat.has_model_for(getattr(transformers, name), config)), None)
    if name is None or not is_causal_model(config):
        return name
    wrapper = compat.model_class_for(getattr(transformers, name), config)
    is_other = wrapper is not compat.model_class_for(transformers.AutoModelForCausalLM, config)
    return name if is_other and wrapper.__name__ in (config.architectures or ()) else None


def is_causal_model(config: Any) -> bool:
    """Whether AutoModelForCausalLM takes the config. Of some wrappers it makes the text decoder alone."""
    return compat.has_model_for(transformers.AutoModelForCausalLM, config)


class LeftOut(nn.Module):
    """Takes a tower's place. It has no weights, and only such sizes as a wrapper may ask a tower for."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(tower).items() if type(value) in (int, float)})
        self.config = tower.config
        self.inner_names = [name for name, _ in tower.named_modules() if name]


@contextlib.contextmanager
def leaving_out_towers(config: Any) -> Iterator[None]:
    """A model of this config that is made within it has none, so their weights are never read."""
    text_types = (type(config), type(config.get_text_config()))

    def stand_in(parent: nn.Module, name: str, child: nn.Module) -> Any:
        is_part = type(getattr(parent, "config", None)) is type(config) and name not in DECODER_NAMES
        is_tower = isinstance(child, transformers.PreTrainedModel) and type(child.config) not in text_types
        return LeftOut(child) if is_part and is_tower else None

    can_spare = config.get_text_config() is not config and config.model_type not in _NEED_TOWERS
    with register_module_module_registration_hook(stand_in) if can_spare else contextlib.nullcontext():
        yield


def left_out_towers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, LeftOut)]


def names_in_towers(model: Any) -> list[str]:
    """Those of the modules that the whole model has beyond this one's."""
    return [f"{tower}.{name}" for tower in left_out_towers(model) for name in model.get_submodule(tower).inner_names]
