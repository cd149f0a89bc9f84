"""`task: kto`. Replies labelled true become likelier than under the reference, and those labelled false less likely.

A row's loss is  w_desirable (1 - sigmoid(beta (r - z)))  or  w_undesirable (1 - sigmoid(beta (z - r))).  r is the
reply's log-probability less that under the reference, and z the step's mean r for replies put behind other prompts.
"""

from collections.abc import Sequence

import numpy as np
import torch

from onward.data.formats.catalogue import WITH_PROMPTS
from onward.engine.examples import Example, TokenizedDataset, first_target
from onward.engine.metrics import Mean, Metric
from onward.models.collate import PackedBatch
from onward.models.scores import logprob_sums
from onward.tasks.base import Model, Phase, Preparation, Sums, Task
from onward.tasks.on_policy import WithLongestReply
from onward.tasks.preference import LOG_RATIO, token_metrics, with_extras


class Kto(Task):
    formats = WITH_PROMPTS
    evaluation_metrics = ("kl", "rewards/margins", "rewards/chosen", "rewards/rejected")
    stores_reference = True

    def reference_examples(self, rows: Sequence[Example]) -> list[Sequence[Example]]:
        return [rows, self._mismatched(rows)]

    def _mismatched(self, rows: Sequence[Example]) -> list[Example]:
        """Each prompt with the next row's reply. A row that is alone in its step has no other."""
        examples, limit = [], self.settings.max_length
        for row, following in zip(rows, [*rows[1:], *rows[:1]], strict=True):
            prompt, reply = slice(first_target(row.labels)), slice(first_target(following.labels), None)
            ids = np.concatenate([row.input_ids[prompt], following.input_ids[reply]])[:limit]
            labels = np.concatenate([row.labels[prompt], following.labels[reply]])[:limit]
            examples.append(Example(ids, labels, (len(ids),)))
        return examples if len(rows) > 1 else []

    def prepare(self, rows: Sequence[Example], preparation: Preparation) -> Sequence[Example]:
        kl = 0.0
        if mismatched := self._mismatched(rows):
            own = list(map(logprob_sums, mismatched, preparation.logprobs(mismatched)))
            kl = max(0.0, float(np.subtract(own, preparation.reference_sums(mismatched)).mean()))
        preparation.log({"kl": Mean(kl * len(rows), len(rows))})
        references = preparation.reference_sums(rows)
        return [with_extras(row, reference=reference, kl=kl) for row, [reference] in zip(rows, references, strict=True)]

    def count(self, example: Example) -> dict[str, float]:
        return {"rows": 1, "desirable": float(example.extras.get("label", False))}

    def loss(self, model: Model, batch: PackedBatch) -> Sums:
        settings, beta, is_good = self.settings, self.settings.beta or 0.0, batch.column("label").bool()
        scores = model.score(batch, statistics=True)
        logps = batch.sum_by_example(scores.logprobs)
        ratios = logps - batch.column("reference")
        gains = beta * (ratios - batch.column("kl"))
        losses = torch.where(
            is_good, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
        )

        logps, rewards = logps.detach(), beta * ratios.detach()
        metrics: dict[str, Metric] = {LOG_RATIO: Mean(ratios.detach().abs().sum(), batch.target_count)}
        for name, among in (("chosen", is_good), ("rejected", ~is_good)):
            metrics[f"rewards/{name}"] = Mean((rewards * among).sum(), among.sum())
            metrics[f"logps/{name}"] = Mean((logps * among).sum(), among.sum())
        rows, good = batch.divisors["rows"], batch.divisors["desirable"]
        if 0 < good < rows:  # weighted so that the mean over the step is the difference of the two means
            weights = torch.where(is_good, rows / good, -rows / (rows - good))
            metrics["rewards/margins"] = Mean((rewards * weights).sum(), len(rewards))
        in_good = batch.for_targets([bool(extras["label"]) for extras in batch.extras])
        return Sums({"rows": losses.sum()}, metrics | token_metrics(scores, in_good, ~in_good))

    def phases(self, rows: TokenizedDataset) -> Sequence[Phase]:
        longest = int(rows.lengths.max())
        room = min(longest, (self.settings.max_length or longest) - longest)
        return [Phase(WithLongestReply(rows, room), learns=False), Phase(rows, learns=True)]

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        return [with_extras(one, label=True, reference=0.0, kl=0.0) for one in super().made_up(lengths, supervised)]
