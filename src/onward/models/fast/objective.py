"""The language-model loss on the fast path."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from onward.core.examples import Example
from onward.core.protocols import Loss
from onward.models.batches import PackedBatch, pack
from onward.models.fast import attention
from onward.models.fast.architectures import SERVED
from onward.models.fast.compiled import compiled_kernels, compiled_softmax
from onward.models.fast.layers import add_gradients_in_place
from onward.models.fast.layout import Layout
from onward.models.fast.loss import ChunkedLoss
from onward.models.fast.pointwise import written_kernels
from onward.models.fast.regions import replace_regions
from onward.models.loading import text_decoder, transformer_blocks


class FastLanguageModel(nn.Module):
    """Changes `model` in place. The head's weight is used within this forward, so FSDP gathers it with the root."""

    def __init__(self, model: Any, loss_chunk_tokens: int, *, compiled: bool = False) -> None:
        super().__init__()
        self.model = model
        self._loss = ChunkedLoss(SERVED[model.config.model_type](model.config), loss_chunk_tokens)
        self._predictors = torch.empty(0)
        text_decoder(model).config._attn_implementation = attention.NAME
        add_gradients_in_place(text_decoder(model))
        kernels = written_kernels(model.config.model_type)
        if compiled:
            kernels, self._loss.softmax = compiled_kernels(kernels), compiled_softmax()
        replace_regions(text_decoder(model), kernels)
        last_mlp: Any = transformer_blocks(model)[-1].mlp
        last_mlp.forward = functools.partial(self._on_predictors, last_mlp.forward)

    def _on_predictors(self, forward: Any, hidden: torch.Tensor) -> torch.Tensor:
        """No attention follows the last block's MLP, so only the positions that the loss reads need it."""
        if len(self._predictors) > 0.9 * hidden.shape[1]:
            return forward(hidden)  # type: ignore[no-any-return]
        return torch.zeros_like(hidden).index_copy(
            1, self._predictors, forward(hidden.index_select(1, self._predictors))
        )

    def collate(self, examples: Sequence[Example]) -> PackedBatch:
        return pack(examples)

    def forward(self, batch: PackedBatch, scale: float) -> Loss:
        self._predictors = batch.predictors
        hidden = text_decoder(self.model)(
            input_ids=batch.input_ids[None],
            position_ids=batch.position_ids[None],
            use_cache=False,
            layout=Layout(batch.document_lengths, batch.input_ids.device),
        ).last_hidden_state
        supervised = hidden.squeeze(0).index_select(0, batch.predictors)
        weight = self.model.get_output_embeddings().weight
        return self._loss(supervised, weight, batch.targets, scale, count_correct=not self.training)
