"""Objectives that call the model exactly as transformers ships it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from onward.core.examples import IGNORED, Example
from onward.core.protocols import Loss
from onward.models.batches import PackedBatch, PaddedBatch, pack, pad


def _scored(logits: torch.Tensor, targets: torch.Tensor, scale: float, *, count_correct: bool) -> Loss:
    summed = nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
    return Loss(summed * scale, summed.detach(), (logits.argmax(-1) == targets).sum() if count_correct else None)


class StockLanguageModel(nn.Module):
    """One document at a time, which keeps them apart in any architecture, convolutions and recurrences included."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Under FSDP every rank must call the model equally often.
        self.agree_on_calls: Callable[[int], int] = int
        config = model.config.get_text_config()
        self._has_extra_loss = any(getattr(config, key, 0) for key in ("output_router_logits", "z_loss_coefficient"))
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def collate(self, examples: Sequence[Example]) -> PackedBatch:
        return pack(examples)

    def forward(self, batch: PackedBatch, scale: float) -> Loss:
        columns = (
            batch.input_ids.split(batch.document_lengths),
            batch.position_ids[batch.predictors].split(batch.document_targets),
            batch.targets.split(batch.document_targets),
        )
        documents = [document for document in zip(*columns, strict=True) if len(document[2])]
        idle = [self._document(*documents[0], 0.0) for _ in range(self.agree_on_calls(len(documents)) - len(documents))]
        losses = [self._document(*document, scale) for document in documents]
        return Loss(
            torch.stack([loss.scaled for loss in losses + idle]).sum(),
            torch.stack([loss.summed for loss in losses]).sum(),
            None if self.training else torch.stack([loss.correct for loss in losses if loss.correct is not None]).sum(),
        )

    def _document(self, input_ids: torch.Tensor, places: torch.Tensor, targets: torch.Tensor, scale: float) -> Loss:
        inputs = {"input_ids": input_ids[None], "use_cache": False}
        if self._has_extra_loss and self.training:
            # The model's own loss holds the router's. Each document weighs by its targets, as in the rest of the loss.
            labels = torch.full_like(input_ids, IGNORED).index_copy_(0, places + 1, targets)
            summed = self.model(**inputs, labels=labels[None]).loss.float() * len(targets)
            return Loss(summed * scale, summed.detach(), None)
        if self._selects_logits:
            logits = self.model(**inputs, logits_to_keep=places).logits[0]
        else:
            logits = self.model(**inputs).logits[0, places]
        return _scored(logits, targets, scale, count_correct=not self.training)


class Classifier(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def collate(self, examples: Sequence[Example]) -> PaddedBatch:
        return pad(examples, self.model.config.get_text_config().pad_token_id)

    def forward(self, batch: PaddedBatch, scale: float) -> Loss:
        types = {} if batch.token_type_ids is None else {"token_type_ids": batch.token_type_ids}
        logits = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **types).logits
        return _scored(logits, batch.targets, scale, count_correct=not self.training)
