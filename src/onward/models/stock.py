"""Scorers that call the model exactly as transformers ships it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from onward.engine.examples import IGNORED, Example, paths_of, starts_of
from onward.models.collate import PackedBatch, PaddedBatch, pad
from onward.models.scores import Logits, Request, Scorer, Scores, concatenated, scores_from_logits


class _Document(NamedTuple):
    """A path through the forest, with the targets that it is called for."""

    input_ids: torch.Tensor
    predictors: torch.Tensor  # within the path
    places: slice  # among the batch's targets


def _unrolled(batch: PackedBatch) -> Iterator[_Document]:
    """Each segment with targets, behind a copy of its ancestors."""
    segments, first_targets = batch.input_ids.split(batch.segment_lengths), starts_of(batch.segment_targets)
    positions = batch.position_ids[batch.predictors]
    for segment, path in enumerate(paths_of(batch.parents)):
        if batch.segment_targets[segment]:
            places = slice(first_targets[segment], first_targets[segment + 1])
            input_ids = segments[segment] if len(path) == 1 else torch.cat([segments[one] for one in path])
            yield _Document(input_ids, positions[places], places)


class StockLanguageModel(Scorer):
    """One document at a time, which keeps them apart in any architecture, convolutions and recurrences included."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # Under FSDP every rank must call the model equally often.
        self.agree_on_calls: Callable[[int], int] = int
        config = model.config.get_text_config()
        self._has_router_loss = any(getattr(config, key, 0) for key in ("output_router_logits", "z_loss_coefficient"))
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def _score(self, batch: PackedBatch, request: Request) -> Scores:
        documents = list(_unrolled(batch))
        idle = self.agree_on_calls(len(documents)) - len(documents)
        with self.patches.applied():
            scores = concatenated([self._score_document(batch, document, request) for document in documents])
            for _ in range(idle):
                # With a gradient of zero, so that the backward pass also calls the model as often as the others' does.
                unused = self._score_document(batch, documents[0], request).logprobs.sum()
                scores = scores._replace(logprobs=scores.logprobs + 0 * unused)
        return scores

    def _score_document(self, batch: PackedBatch, document: _Document, request: Request) -> Scores:
        targets = batch.targets[document.places]
        if not (self._has_router_loss and self.model.training):
            return scores_from_logits(self._logits_of(document), targets, document.places, request)
        # Only the model's own loss holds the router's, so the cross-entropy is taken out of it again.
        labels = torch.full_like(document.input_ids, IGNORED).index_copy_(0, document.predictors + 1, targets)
        output = self.model(input_ids=document.input_ids[None], labels=labels[None], use_cache=False)
        logits = output.logits[0, document.predictors].float()
        router_loss = output.loss.float() - torch.nn.functional.cross_entropy(logits, targets)
        scores = scores_from_logits(logits, targets, document.places, request)
        return scores._replace(router_loss=router_loss * len(targets))

    def _logits_of(self, document: _Document) -> Any:
        inputs = {"input_ids": document.input_ids[None], "use_cache": False}
        if self._selects_logits:
            return self.model(**inputs, logits_to_keep=document.predictors).logits[0]
        return self.model(**inputs).logits[0, document.predictors]

    def logits(self, batch: PackedBatch) -> Logits:
        with self.patches.applied():
            logits = torch.cat([self._logits_of(document) for document in _unrolled(batch)])
        return lambda places: logits[places].float()


class Classifier(Scorer):
    def collate(self, examples: Sequence[Example]) -> PaddedBatch:
        return pad(examples, self.model.config.get_text_config().pad_token_id)

    def _score(self, batch: PaddedBatch, request: Request) -> Scores:
        return scores_from_logits(self.logits(batch)(slice(None)), batch.targets, slice(None), request)

    def logits(self, batch: PaddedBatch) -> Logits:
        types = {} if batch.token_type_ids is None else {"token_type_ids": batch.token_type_ids}
        with self.patches.applied():
            logits = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **types).logits
        return lambda places: logits[places].float()
