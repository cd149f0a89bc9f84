"""The language-model loss on the fast path."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from onward.core.examples import Example
from onward.core.protocols import Loss
from onward.models.batches import PackedBatch, pack
from onward.models.fast import attention
from onward.models.fast.architectures import SERVED
from onward.models.fast.layers import add_gradients_in_place
from onward.models.fast.layout import Layout
from onward.models.fast.loss import ChunkedLoss
from onward.models.loading import text_decoder


class FastLanguageModel(nn.Module):
    """Changes `model` in place. The head's weight is used within this forward, so FSDP gathers it with the root."""

    def __init__(self, model: Any, loss_chunk_tokens: int, *, compiled: bool = False) -> None:
        super().__init__()
        self.model = model
        self.loss = ChunkedLoss(SERVED[model.config.model_type](model.config), loss_chunk_tokens)
        text_decoder(model).config._attn_implementation = attention.NAME
        add_gradients_in_place(text_decoder(model))

    def collate(self, examples: Sequence[Example]) -> PackedBatch:
        return pack(examples)

    def forward(self, batch: PackedBatch, scale: float) -> Loss:
        hidden = text_decoder(self.model)(
            input_ids=batch.input_ids[None],
            position_ids=batch.position_ids[None],
            use_cache=False,
            layout=Layout(batch.document_lengths, batch.input_ids.device),
        ).last_hidden_state
        supervised = hidden.squeeze(0).index_select(0, batch.predictors)
        weight = self.model.get_output_embeddings().weight
        return self.loss(supervised, weight, batch.targets, scale, count_correct=not self.training)
