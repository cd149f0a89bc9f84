"""A language model's scores on the fast path."""

import dataclasses
from typing import Any

import torch

from onward import compat
from onward.models.collate import PackedBatch
from onward.models.fast import attention
from onward.models.fast.architectures import SERVED
from onward.models.fast.compiled import OnFallback, compiled_kernels, compiled_softmax, warn_of_fallback
from onward.models.fast.cpu_matmul import use_onednn_where_faster
from onward.models.fast.embedding import add_embedding_gradients_in_place
from onward.models.fast.head import ChunkedHead
from onward.models.fast.kernels import replace_regions
from onward.models.fast.layout import Layout
from onward.models.fast.lora_product import add_adapters_into_products
from onward.models.fast.written_kernels import written_kernels
from onward.models.loading import text_decoder
from onward.models.scores import Logits, Request, Scorer, Scores
from onward.models.token_rows import TrainedRows


class FastLanguageModel(Scorer):
    def __init__(
        self, model: Any, loss_chunk_tokens: int, *, compiled: bool = False, on_fallback: OnFallback = warn_of_fallback
    ) -> None:
        super().__init__(model)
        self._decoder = text_decoder(model)
        self._trained_rows = TrainedRows.of(model.get_output_embeddings())
        attention.check_layer_types(self._decoder.config)
        self.head = ChunkedHead(SERVED[model.config.model_type](model.config), loss_chunk_tokens)
        kernels = written_kernels(model.config.model_type)
        if compiled:
            kernels = compiled_kernels(kernels, on_fallback)
            self.head = dataclasses.replace(self.head, softmax=compiled_softmax(on_fallback))
        self.patches.add(self._decoder.config, compat.ATTENTION_ATTRIBUTE, attention.NAME)
        add_embedding_gradients_in_place(self._decoder, self.patches)
        use_onednn_where_faster(self._decoder, self.patches)
        add_adapters_into_products(self._decoder, self.patches)
        replace_regions(self._decoder, kernels, self.patches)

    def hidden(self, batch: PackedBatch) -> torch.Tensor:
        """One row for each target: the state from which it is predicted."""
        with self.patches.applied():
            hidden: torch.Tensor = self._decoder(
                input_ids=batch.input_ids[None],
                position_ids=batch.position_ids[None],
                use_cache=False,
                layout=Layout(batch.segment_lengths, batch.parents, batch.input_ids.device),
            ).last_hidden_state
        return hidden.squeeze(0).index_select(0, batch.predictors)

    def _output_layer(self) -> tuple[ChunkedHead, Any]:
        """The head and the weight to give it. Asked for at each use, since FSDP swaps the weights."""
        if (rows := self._trained_rows) and rows.are_on:
            return dataclasses.replace(self.head, frozen=rows.table), rows.values
        return self.head, self.model.get_output_embeddings().weight

    def _score(self, batch: PackedBatch, request: Request) -> Scores:
        head, weight = self._output_layer()
        return head.score(self.hidden(batch), weight, batch.targets, request)

    def logits(self, batch: PackedBatch) -> Logits:
        hidden, (head, weight) = self.hidden(batch), self._output_layer()
        if not torch.is_grad_enabled():  # the logits are made later, and must not train a teacher's output layer then
            weight = weight.detach()
        return lambda places: head.logits(hidden[places], weight)

    def scaled_cross_entropy(
        self, batch: PackedBatch, weights: torch.Tensor | None, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not torch.is_grad_enabled():
            return super().scaled_cross_entropy(batch, weights, scale)
        head, weight = self._output_layer()
        return head.scaled_cross_entropy(self.hidden(batch), weight, batch.targets, weights, scale)
