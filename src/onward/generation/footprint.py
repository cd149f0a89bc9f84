"""The memory that decoding takes beside the weights, from the model's config. It errs on the high side."""

from dataclasses import dataclass
from typing import Any

from onward.generation.draws import ROWS_AT_ONCE
from onward.generation.packed_cache import KEY_STEP

_FP32 = 4
_SORTING = 32  # bytes for each word of a row that is being drawn from: its scores, sorted, with indices and sums
_LARGEST_STATE = 256  # for each channel of a recurrent layer, whose channels are twice the model's width


@dataclass(frozen=True)
class Footprint:
    cached_token: int  # in all layers, with the copies that one layer makes of its own
    computed_token: int  # of a prompt, while a block works on it
    scored_pair: int  # of a query and a key, where the stock attention writes its scores out
    row: int  # its logits and its recurrent state
    words: int
    prefill_tokens: int | None  # computed at once; None where all prompts of the batch are

    @classmethod
    def of(cls, config: Any, itemsize: int, prefill_tokens: int | None) -> "Footprint":
        text = config.get_text_config()
        of_layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]

        def most(*keys: str) -> int:
            values = [getattr(layer, key, None) for layer in of_layers for key in keys]
            sizes = [size for value in values for size in (value if isinstance(value, list) else [value])]
            return max((size for size in sizes if isinstance(size, int)), default=0)

        width, layers = most("hidden_size", "d_model"), most("num_hidden_layers", "decoder_layers") or 1
        heads = most("num_attention_heads")
        size = most("head_dim", "qk_head_dim", "global_head_dim") or width // max(1, heads)
        keys = 2 * (most("num_key_value_heads") or heads) * size * itemsize
        experts = most("moe_intermediate_size", "intermediate_size", "hidden_size") * most("num_experts_per_tok")
        inner = max(most("intermediate_size", "ffn_dim") or 4 * width, experts)
        is_stock = prefill_tokens is None
        kinds = getattr(text, "layer_types", None) or ["full_attention" if heads else "recurrent"]
        is_recurrent = not set(kinds) <= {"full_attention", "sliding_attention"}
        state = 2 * width * _LARGEST_STATE * _FP32 * is_recurrent
        return cls(
            cached_token=keys * (layers + 3) + 2 * heads * size * itemsize * is_stock,
            computed_token=_FP32 * (4 * inner + 12 * max(width, heads * size)) + state // 4,
            scored_pair=3 * _FP32 * heads * is_stock,
            row=2 * _FP32 * text.vocab_size + (layers + 2) * state,
            words=text.vocab_size,
            prefill_tokens=prefill_tokens,
        )

    def bytes_for(self, rows: int, prompt: int, completion: int) -> int:
        """Of a batch whose longest prompt has that many tokens."""
        computed = rows * prompt
        if self.prefill_tokens is not None:
            computed = min(computed, max(self.prefill_tokens, prompt, rows))
        held = rows * (self.row + self.cached_token * (prompt + completion + KEY_STEP))
        prefill = computed * (self.computed_token + self.scored_pair * prompt)
        return held + max(prefill, _SORTING * self.words * min(rows, ROWS_AT_ONCE))
