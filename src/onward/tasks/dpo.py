"""`task: dpo`. The chosen reply becomes likelier than the rejected one, each against the reference model.

A pair's loss is  -log sigmoid(beta (r_chosen - r_rejected)),  where r is a reply's log-probability less that under the
reference. `loss_type` picks another function of the same figures.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from onward.data.formats.catalogue import WITH_PROMPTS
from onward.engine.examples import IGNORED, Example, targets_by_segment
from onward.engine.metrics import Mean, Metric
from onward.models.collate import PackedBatch
from onward.settings.schema import Settings
from onward.settings.tasks import REFERENCE_FREE
from onward.tasks.base import Model, Preparation, Sums, Task
from onward.tasks.preference import LOG_RATIO, length_metrics, made_up_pair, token_metrics, with_extras

_ALMOST_CERTAIN = -1e-6  # a log-probability of 0 has infinite odds


class Dpo(Task):
    formats = WITH_PROMPTS
    evaluation_metrics = ("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.beta, self.loss_type = settings.beta or 0.0, settings.loss_type
        self.stores_reference = self.loss_type not in REFERENCE_FREE

    def prepare(self, rows: Sequence[Example], preparation: Preparation) -> Sequence[Example]:
        references = preparation.reference_sums(rows) if self.stores_reference else [(0.0, 0.0)] * len(rows)
        return [self._example(row, reference) for row, reference in zip(rows, references, strict=True)]

    def _example(self, pair: Example, reference: Sequence[float]) -> Example:
        pair = with_extras(pair, lengths=targets_by_segment(pair), reference=reference)
        if self.loss_type != "orpo":
            return pair
        labels, chosen = pair.labels.copy(), slice(1, pair.segment_lengths[0])
        labels[chosen] = pair.input_ids[chosen]  # ORPO's cross-entropy covers the prompt too
        return with_extras(replace(pair, labels=labels), in_reply=(pair.labels != IGNORED)[labels != IGNORED])

    def count(self, example: Example) -> dict[str, float]:
        targets = targets_by_segment(example)
        return {"pairs": 1, "chosen": example.extras.get("lengths", targets)[0], "with_prompt": targets[0]}

    def loss(self, model: Model, batch: PackedBatch) -> Sums:
        scores, lengths = model.score(batch, accuracy=True, statistics=True), batch.column("lengths")
        is_orpo, is_chosen = self.loss_type == "orpo", batch.for_targets([True, False] * len(lengths))
        in_reply = batch.per_target("in_reply").bool() if is_orpo else torch.ones_like(is_chosen)
        logps = _by_side(scores.logprobs * in_reply, batch)
        ratios = logps - batch.column("reference")
        terms = {"pairs": self._losses(ratios, ratios / lengths).sum()}
        if self.settings.sft_weight:
            terms["chosen"] = -self.settings.sft_weight * logps[:, 0].sum()
        if is_orpo:
            terms["with_prompt"] = -(scores.logprobs * is_chosen).sum()

        metrics = self._metrics(logps.detach(), ratios.detach(), lengths)
        if is_orpo:
            metrics["nll_loss"] = Mean(terms["with_prompt"].detach(), is_chosen.sum())
        return Sums(terms, metrics | token_metrics(scores, is_chosen & in_reply, ~is_chosen))

    def _metrics(self, logps: torch.Tensor, ratios: torch.Tensor, lengths: torch.Tensor) -> dict[str, Metric]:
        rewards = self.beta * (ratios if self.stores_reference else ratios / lengths)
        margins, pairs = _difference(rewards), len(lengths)
        metrics: dict[str, Metric] = {
            "rewards/accuracies": Mean((margins > 0).sum(), pairs),
            "rewards/margins": Mean(margins.sum(), pairs),
            **length_metrics(lengths, margins),
        }
        for side, name in enumerate(("chosen", "rejected")):
            metrics[f"rewards/{name}"] = Mean(rewards[:, side].sum(), pairs)
            metrics[f"logps/{name}"] = Mean(logps[:, side].sum(), pairs)
        if self.stores_reference:
            metrics[LOG_RATIO] = Mean(ratios.abs().sum(), lengths.sum())
        if self.loss_type == "orpo":
            odds = _log_odds_ratio(logps / lengths)
            metrics |= {
                "log_odds_chosen": Mean(odds.sum(), pairs),
                "log_odds_ratio": Mean(logsigmoid(odds).sum(), pairs),
            }
        return metrics

    def _losses(self, ratios: torch.Tensor, per_token: torch.Tensor) -> torch.Tensor:
        """Of each pair. Without a reference, the ratios are the log-probabilities themselves."""
        beta, smoothing = self.beta, self.settings.label_smoothing
        z = beta * _difference(ratios)
        match self.loss_type:
            case "hinge":
                return (1 - z).relu()
            case "robust":
                return (-(1 - smoothing) * logsigmoid(z) + smoothing * logsigmoid(-z)) / (1 - 2 * smoothing)
            case "ipo":
                return (_difference(per_token) - 1 / (2 * beta)).square()
            case "sigmoid_norm":
                return -logsigmoid(beta * _difference(per_token))
            case "simpo":
                z = beta * _difference(per_token) - self.settings.simpo_gamma
                return -(1 - smoothing) * logsigmoid(z) - smoothing * logsigmoid(-z)
            case "orpo":
                return -beta * logsigmoid(_log_odds_ratio(per_token))
        return -logsigmoid(z)

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        documents = super().made_up(lengths, 1.0 if self.loss_type == "orpo" else supervised)
        return [self._example(made_up_pair(one, 2), (0.0, 0.0)) for one in documents]


def _by_side(values: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
    """From a value for each target to a row for each pair, with the sums of its chosen and its rejected side."""
    return batch.sum_by_segment(values).view(-1, 2)


def _log_odds_ratio(per_token: torch.Tensor) -> torch.Tensor:
    return _difference(per_token - (-per_token.clamp(max=_ALMOST_CERTAIN).expm1()).log())


def _difference(sides: torch.Tensor) -> torch.Tensor:
    return sides[:, 0] - sides[:, 1]
