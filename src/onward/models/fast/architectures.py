"""The architectures that the fast path serves. Each has a line, which the tests and the parity check cover."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LogitTransform:
    """What the model does to its logits after the output layer."""

    scale: float = 1.0
    cap: float | None = None

    def at_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def _plain(config: Any) -> LogitTransform:
    return LogitTransform()


def _capped(config: Any) -> LogitTransform:
    return LogitTransform(cap=config.final_logit_softcapping)


SERVED: dict[str, Callable[[Any], LogitTransform]] = {
    "llama": _plain,
    "mistral": _plain,
    "qwen2": _plain,
    "qwen3": _plain,
    "gemma": _plain,
    "gemma2": _capped,
    "gemma3_text": _capped,
    "gemma3": _plain,  # with a vision tower; this class leaves its logits uncapped
    "phi3": _plain,
    "gpt2": _plain,
    "gpt_neox": _plain,
    "olmo2": _plain,
    "smollm3": _plain,
    "granite": lambda config: LogitTransform(scale=1 / config.logits_scaling),
    "cohere": lambda config: LogitTransform(scale=config.logit_scale),
}
INTERLEAVED_ROTARY = {"cohere"}  # turns neighbouring pairs, where the others pair a head's two halves


def obstacle(config: Any, longest_document: int) -> str | None:
    """Why the fast path cannot serve this model, if it cannot."""
    text = config.get_text_config()
    if config.model_type not in SERVED or is_remote(config):
        return f"the fast path does not serve the {config.model_type} architecture"
    if (switch := rotary_switch(config)) and longest_document > switch:
        return f"past {switch} tokens, this model's rotary frequencies depend on the longest example of a micro-batch"
    if getattr(text, "use_bidirectional_attention", False):
        return "this model's attention is not causal"
    return None


def rotary_switch(config: Any) -> int | None:
    """The length past which the rotary frequencies follow the longest row of a call, where there is one."""
    text = config.get_text_config()
    ropes = getattr(text, "rope_parameters", None) or {}
    switches = [
        rope.get("original_max_position_embeddings") or text.max_position_embeddings
        for rope in [own for own in ropes.values() if isinstance(own, dict)] or [ropes]  # or one for each kind of layer
        if rope.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(switches, default=None)


def is_remote(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.")
