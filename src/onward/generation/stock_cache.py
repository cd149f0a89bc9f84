"""Decoding with transformers' own cache, for any architecture.

Nothing is padded, since recurrent layers and absolute positions would feel it. The rows start together at the length
of the shortest prompt, and a longer prompt's row is given its own tokens until it has none left.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from onward import compat
from onward.models.collate import send

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by the model and the version of transformers
_STATE_ELSEWHERE = ("cpmant", "recurrent_gemma")  # they take a cache, and keep part of a row's state outside it
_WINDOW_UNUSED = ("moshi",)  # its mask has no window, but a cache made from its config would forget keys past one


def cache_argument(model: Any) -> str | None:
    """None for a model that has no cache whose rows can be chosen. Each of its tokens computes the whole text again."""
    parameters = inspect.signature(model.forward).parameters
    names = [name for name in _CACHE_ARGUMENTS if name in parameters]
    is_usable = compat.takes_dynamic_cache(model) and model.config.model_type not in _STATE_ELSEWHERE
    return names[0] if names and is_usable else None


class StockCache:
    def __init__(self, model: Any, device: torch.device, before_call: Callable[[], None]) -> None:
        self._model, self._device, self._before_call = model, device, before_call
        self._argument = cache_argument(model)
        self._cache: Any = None
        self._parameters = inspect.signature(model.forward).parameters
        self._texts = np.zeros((0, 0), dtype=np.int64)
        text = model.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        # Past this length the rotary frequencies change for all tokens, so the cached keys no longer hold.
        self._switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None

    def start(self, prompts: Sequence[NDArray[np.int64]], most_tokens: int) -> torch.Tensor:
        """The logits after the prompts, which are of one length."""
        self._texts, rows = np.unique(np.stack(prompts), axis=0, return_inverse=True)
        logits = self._prefill()
        self.keep(rows.flatten().tolist())
        return logits[self._send(rows.flatten())]

    def advance(self, tokens: Sequence[int]) -> torch.Tensor:
        self._texts = np.concatenate([self._texts, np.array(tokens)[:, None]], axis=1)
        length = self._texts.shape[1]
        if self._argument is None or length - 1 == self._switch:
            return self._prefill()
        return self._call(self._texts, length - 1)

    def keep(self, rows: Sequence[int]) -> list[int]:
        self._texts = self._texts[rows]
        if self._cache is not None:
            self._cache.reorder_cache(self._send(np.array(rows)))
        return list(rows)

    def _prefill(self) -> torch.Tensor:
        common = 0
        if self._argument:
            text = self._model.config.get_text_config(decoder=True)
            # A decoder taken from an encoder-decoder has the encoder's number of layers in its config.
            misleads = hasattr(text, "decoder_layers") or text.model_type in _WINDOW_UNUSED
            self._cache = DynamicCache(config=None if misleads else text)
            common = self._common_length(self._cache)
            if common:
                self._call(self._texts[:1, :common], 0)
                self._cache.reorder_cache(self._send(np.zeros(len(self._texts), dtype=np.int64)))
        return self._call(self._texts, common)

    def _common_length(self, cache: Any) -> int:
        """0 unless all layers are of plain attention: some others take only single tokens once they have a state."""
        is_plain = all(type(layer) is DynamicLayer for layer in cache.layers)
        if len(self._texts) == 1 or not is_plain or self._switch:
            return 0
        return int((self._texts != self._texts[0]).any(0).argmax())

    def _call(self, texts: NDArray[np.int64], start: int) -> torch.Tensor:
        inputs: dict[str, Any] = {"input_ids": self._send(texts[:, start:]), "use_cache": self._argument is not None}
        if self._argument:
            inputs[self._argument] = self._cache
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        self._before_call()
        logits: torch.Tensor = self._model(**inputs).logits[:, -1]
        return logits

    def _send(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        return send(torch.tensor(numbers, dtype=torch.int64), self._device)
