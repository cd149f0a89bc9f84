"""A model's own eager attention under transformers' own mask, a few queries at a time, so that long documents fit."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from onward import compat
from onward.models.fast.architectures import NotServed
from onward.models.loading import text_decoder
from onward.models.patches import Patches

_NAME = "onward_reference"
_QUERIES = 64  # at a time. Their scores then take about as much memory as an MLP's activations


@dataclass
class ReferenceAttention:
    is_jolted: bool = False  # the queries are moved by one rounding, which shows how far rounding carries
    # For each call, whether transformers' mask is another than the causal one, with the window that the call names.
    other_masks: list[torch.Tensor] = field(default_factory=list)

    def add_to(self, model: Any, patches: Patches) -> None:
        decoder = text_decoder(model)
        for config in (decoder.config, model.config.get_text_config()):
            patches.add(config, compat.ATTENTION_ATTRIBUTE, _NAME)
        for module in decoder.modules():
            if _eager_attention_of(type(module)):
                patches.add(module, _NAME, self)

    def attend(self, module: Any, query: Any, key: Any, value: Any, make_mask: Any, **options: Any) -> torch.Tensor:
        """On one document: (1, heads, tokens, size) in, and (1, tokens, heads, size) out."""
        eager: Any = _eager_attention_of(type(module))
        tokens = query.shape[2]
        window, places = options.get("sliding_window") or tokens, torch.arange(tokens, device=query.device)
        if self.is_jolted:
            signs = torch.arange(query.shape[-1], device=query.device) % 2 * 2 - 1
            query = query + query * signs * torch.finfo(query.dtype).eps
        outputs, differs = [], []
        for start in range(0, tokens, _QUERIES):
            rows = slice(start, min(tokens, start + _QUERIES))
            mask = make_mask(q_length=rows.stop - start, q_offset=start)
            distances = places[rows, None] - places
            differs.append(((mask == 0) != ((distances >= 0) & (distances < window))).any())
            seen = slice(max(0, start - window + 1), rows.stop)
            heads = query[:, :, rows], key[:, :, seen], value[:, :, seen]
            outputs.append(eager(module, *heads, mask[..., seen], **options)[0])
        self.other_masks.append(torch.stack(differs).any())
        return torch.cat(outputs, dim=1)


def _eager_attention_of(kind: Any) -> Any:
    forward = inspect.unwrap(kind.forward)
    return getattr(forward, "__globals__", {}).get("eager_attention_forward")


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    return getattr(module, _NAME).attend(module, query, key, value, attention_mask, **options), None


class _MaskOnDemand:
    """What a model gets in place of its mask, which would have an entry for every pair of tokens."""

    def __init__(self, **request: Any) -> None:
        self._request = request

    def __call__(self, **rows: int) -> Any:
        return AttentionMaskInterface()["eager"](**self._request | rows)

    def __getitem__(self, index: Any) -> "_MaskOnDemand":
        """Gemma 4 takes a slice that leaves nothing out."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise NotServed("the model changes its attention mask")
        return self


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _MaskOnDemand)
