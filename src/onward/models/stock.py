"""Scorers that call the model exactly as transformers ships it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onward import compat
from onward.engine.examples import IGNORED, Example, paths_of, starts_of
from onward.models import padding
from onward.models.collate import PackedBatch, PaddedBatch, joined, pad, send
from onward.models.scores import Logits, Scorer, ScoreRequest, Scores, concatenated, scores_from_logits

_CHUNK_TARGETS = 512  # whose logits are widened to fp32 at a time


class _Call(NamedTuple):
    """Paths through the forest, one a row, with the targets that the model is called for."""

    input_ids: torch.Tensor
    predictors: torch.Tensor  # among the rows laid end to end
    places: torch.Tensor  # among the batch's targets


def _calls(batch: PackedBatch, longest_shared: float) -> list[_Call]:
    """Each segment with targets gets a row, behind a copy of its ancestors. The padding repeats its last token."""
    starts, first_targets = starts_of(batch.segment_lengths), starts_of(batch.segment_targets)
    paths = [path for path in paths_of(batch.parents) if batch.segment_targets[path[-1]]]
    tokens = [np.concatenate([np.arange(starts[one], starts[one + 1]) for one in path]) for path in paths]
    targets = [np.arange(first_targets[path[-1]], first_targets[path[-1] + 1]) for path in paths]
    device, positions, calls = batch.input_ids.device, batch.position_ids[batch.predictors], []
    for group in padding.like_lengths(list(map(len, tokens)), padding.most_padding(device.type), longest_shared):
        width = len(tokens[group[0]])
        indices = (
            np.stack([np.pad(tokens[path], (0, width - len(tokens[path])), "edge") for path in group]),
            np.repeat(np.arange(len(group)) * width, [len(targets[path]) for path in group]),
            np.concatenate([targets[path] for path in group]),
        )
        rows, row_starts, places = (send(torch.tensor(index), device) for index in indices)
        calls.append(_Call(batch.input_ids[rows], row_starts + positions[places], places))
    return calls


def _batch_order(calls: Sequence[_Call]) -> torch.Tensor:
    """For each of the batch's targets, its place among those of the calls."""
    return torch.cat([call.places for call in calls]).argsort()


class StockLanguageModel(Scorer):
    """Documents of like length share a call, as rows padded on the right."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # Under FSDP every rank must call the model equally often.
        self.agree_on_calls: Callable[[int], int] = int
        self.longest_shared = padding.longest_shared(model.config)
        self._has_router_loss = padding.has_router_loss(model.config)
        # A model that takes this treats each position by itself, from its output layer on.
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def parts(self, batch: PackedBatch, *, by_document: bool) -> list[PackedBatch]:
        """Its documents, or its examples, in groups that would share a call."""
        singles = batch.parts(by_document=by_document)
        lengths = [
            max(sum(single.segment_lengths[one] for one in path) for path in paths_of(single.parents))
            for single in singles
        ]
        groups = padding.like_lengths(lengths, padding.most_padding(batch.input_ids.device.type), self.longest_shared)
        return [joined([singles[place] for place in group]) for group in groups]

    def _score(self, batch: PackedBatch, request: ScoreRequest) -> Scores:
        calls = _calls(batch, self.longest_shared)
        idle = self.agree_on_calls(len(calls)) - len(calls)
        with self.patches.applied():
            scores = concatenated([self._score_call(batch, call, request) for call in calls])
            for _ in range(idle):
                # With a gradient of zero, so that the backward pass also calls the model as often as the others' does.
                unused = self._score_call(batch, calls[0], request).logprobs.sum()
                scores = scores._replace(logprobs=scores.logprobs + 0 * unused)
        order = _batch_order(calls)
        columns: list[Any] = [None if column is None else column[order] for column in scores[:-1]]
        return Scores(*columns)._replace(router_loss=scores.router_loss)

    def _score_call(self, batch: PackedBatch, call: _Call, request: ScoreRequest) -> Scores:
        if self._has_router_loss and self.model.training:
            return self._score_with_router_loss(batch.targets[call.places], call, request)
        chunks = zip(self._logits_of(call).split(_CHUNK_TARGETS), call.places.split(_CHUNK_TARGETS), strict=True)
        return concatenated([scores_from_logits(logits, batch.targets[at], at, request) for logits, at in chunks])

    def _score_with_router_loss(self, targets: torch.Tensor, call: _Call, request: ScoreRequest) -> Scores:
        """Of one document. Only the model's own loss holds the router's, so the cross-entropy is taken out again."""
        labels = torch.full_like(call.input_ids, IGNORED).index_copy_(1, call.predictors + 1, targets[None])
        output = self._output_of(call, labels=labels)
        logits = output.logits[0, call.predictors].float()
        router_loss = output.loss.float() - torch.nn.functional.cross_entropy(logits, targets)
        scores = scores_from_logits(logits, targets, call.places, request)
        return scores._replace(router_loss=router_loss * len(targets))

    def _output_of(self, call: _Call, **options: Any) -> Any:
        with compat.taking_rows_as_unpacked() if call.input_ids.is_cuda else contextlib.nullcontext():
            return self.model(input_ids=call.input_ids, use_cache=False, **options)

    def _logits_of(self, call: _Call) -> Any:
        with self._output_layer_on_predictors(call) as selections:
            logits = self._output_of(call).logits.flatten(0, 1)
        return logits if selections else logits[call.predictors]

    @contextlib.contextmanager
    def _output_layer_on_predictors(self, call: _Call) -> Iterator[list[bool]]:
        """`logits_to_keep` would keep the same positions of every row. Gives a list that is empty unless it worked."""
        layer, selections = self.model.get_output_embeddings(), []

        def select(layer: Any, arguments: tuple[Any, ...]) -> Any:
            if len(arguments) != 1 or arguments[0].shape[:-1] != call.input_ids.shape:
                return None
            selections.append(True)
            return arguments[0].flatten(0, 1)[call.predictors][None]

        can_select = self._selects_logits and layer is not None
        with layer.register_forward_pre_hook(select) if can_select else contextlib.nullcontext():
            yield selections

    def logits(self, batch: PackedBatch) -> Logits:
        calls = _calls(batch, self.longest_shared)
        with self.patches.applied():
            logits = torch.cat([self._logits_of(call) for call in calls])
        order = _batch_order(calls)
        return lambda places: logits[order[places]].float()


class Classifier(Scorer):
    def collate(self, examples: Sequence[Example]) -> PaddedBatch:
        return pad(examples, self.model.config.get_text_config().pad_token_id)

    def _score(self, batch: PaddedBatch, request: ScoreRequest) -> Scores:
        return scores_from_logits(self.logits(batch)(slice(None)), batch.targets, slice(None), request)

    def logits(self, batch: PaddedBatch) -> Logits:
        types = {} if batch.token_type_ids is None else {"token_type_ids": batch.token_type_ids}
        with self.patches.applied():
            logits = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **types).logits
        return lambda places: logits[places].float()
