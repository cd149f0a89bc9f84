"""`task: classify`. The loss is the mean cross-entropy of a step's labels."""

from collections.abc import Sequence

import numpy as np

from onward.data.formats.classes import CLASS_FORMATS
from onward.engine.examples import Example
from onward.engine.metrics import Mean
from onward.models.collate import PaddedBatch
from onward.models.kinds import CLASSIFIER
from onward.tasks.base import Model, Sums, Task


class Classification(Task):
    formats = CLASS_FORMATS
    model_kind = CLASSIFIER
    packs_documents = False
    evaluation_metrics = ("accuracy",)

    def count(self, example: Example) -> dict[str, float]:
        return {"rows": 1}

    def loss(self, model: Model, batch: PaddedBatch) -> Sums:
        return Sums({"rows": -model.score(batch).logprobs.sum()})

    def evaluate(self, model: Model, batch: PaddedBatch) -> Sums:
        scores = model.score(batch, accuracy=True)
        assert scores.correct is not None
        return Sums({"rows": -scores.logprobs.sum()}, {"accuracy": Mean(scores.correct.sum(), batch.target_count)})

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        label = np.zeros(1, dtype=np.int64)
        return [Example(np.zeros(length, dtype=np.int64), label, (length,)) for length in lengths]
