"""A reward model's scores on the fast path, where the two sides of a pair can share their prompt."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from onward.engine.examples import Example, starts_of
from onward.models.collate import PackedBatch, pack
from onward.models.fast.architectures import LogitTransform
from onward.models.fast.scorer import FastLanguageModel
from onward.models.scores import Logits, ScoreRequest, Scores, scores_from_logits


class FastRewardModel(FastLanguageModel):
    """Each document has one target, where transformers reads its score: at the last token that is not the pad token."""

    def _logit_transform(self) -> LogitTransform:
        return LogitTransform()

    def collate(self, examples: Sequence[Example]) -> PackedBatch:
        batch, ids = pack(examples), np.concatenate([example.input_ids for example in examples])
        is_real = ids != self.model.config.get_text_config().pad_token_id
        starts = starts_of(batch.segment_lengths)[:-1]
        last = np.maximum(np.maximum.reduceat(np.arange(batch.tokens) * is_real, starts), starts)
        targets = torch.zeros(len(starts), dtype=torch.int64)
        return dataclasses.replace(
            batch, targets=targets, predictors=torch.tensor(last), segment_targets=(1,) * len(starts)
        )

    def _score(self, batch: PackedBatch, request: ScoreRequest) -> Scores:
        return scores_from_logits(self.logits(batch)(slice(None)), batch.targets, slice(None), request)

    def logits(self, batch: PackedBatch) -> Logits:
        hidden = self.hidden(batch)
        with self.patches.applied():
            logits = self.model.score(hidden)
        return lambda places: logits[places].float()
