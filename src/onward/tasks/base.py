"""What a task is: the rows that it takes, its model, its divisors, its loss and its metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from onward.data.formats.records import DatasetFormat
from onward.engine.examples import IGNORED, Example, TokenizedDataset
from onward.engine.metrics import Metric
from onward.generation.scoring import ModelReward, Reply, ReplyScorer, ReplyScores
from onward.models.kinds import CAUSAL_LM, ModelKind
from onward.models.scores import Logits, Scorer, Scores
from onward.settings.schema import Settings
from onward.usercode import UserCodeError


class Model(Protocol):
    def score(self, batch: Any, **request: Any) -> Scores:
        """One call of the model. The keywords are the fields of `onward.models.scores.ScoreRequest`."""

    def logits(self, batch: Any) -> Logits:
        """For a model with a small head of its own."""


@dataclass(frozen=True)
class CrossEntropy:
    """A term of a loss: the targets' cross-entropy, each times a weight that does not depend on the model.

    It is computed only once its scale is known, with its gradient made in the same sweep. That gradient would be
    wrong for any function of the term, so this is not a tensor and takes no arithmetic. Use `Model.score` for that.
    """

    weights: torch.Tensor | None = None  # one for each target; by default, all 1


@dataclass(frozen=True)
class Sums:
    """A micro-batch's part of a loss. The trainer divides each term by the divisor of its name."""

    terms: Mapping[str, torch.Tensor | CrossEntropy]
    metrics: Mapping[str, Metric] = field(default_factory=dict)


class Preparation(Protocol):
    """The model as it stands before a step, without gradients or dropout. Every rank must make the same calls."""

    @property
    def step(self) -> int | None:
        """None for an evaluation."""

    @property
    def model(self) -> Any:
        """The transformers model, on this rank."""

    def logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        """Of each example's targets. The ranks share the work, and all get the whole result."""

    def reference_logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        """The same, under `ref_model`, or else the model as the run began if the task `keeps_initial_weights`."""

    def reference_sums(self, examples: Sequence[Example]) -> list[list[float]]:
        """The reference's log-probability of each document of each example, for a task that `stores_reference`."""

    def sample(self, rows: Sequence[Example], count: int) -> list[Reply]:
        """That many replies to each row of a task that `takes_prompts`, row by row."""

    def score(self, scorer: ReplyScorer, replies: Sequence[Reply], group: int) -> ReplyScores:
        """Each rank scores some whole groups of that size."""

    def log(self, metrics: Mapping[str, Metric]) -> None:
        """Figures of the whole step, or of this part of an evaluation."""

    def record(self, replies: Sequence[Reply], columns: Mapping[str, Sequence[Any]]) -> None:
        """For `completions.jsonl`. A column has a value for each reply."""


@dataclass(frozen=True)
class Phase:
    """A part of the work, for the planner, which makes room for the largest."""

    examples: TokenizedDataset  # as long as any that it may meet
    learns: bool  # with gradients
    examples_per_row: int = 1


class Task(ABC):
    formats: ClassVar[Sequence[DatasetFormat]]  # of the rows that it takes
    keeps_columns: ClassVar[bool] = False  # whether an example's `extras` hold its row's other columns
    takes_prompts: ClassVar[bool] = False  # whether a row is only a prompt, to which the model writes the replies
    samples_per_row = 1  # of such a task
    steps_per_preparation = 1  # how many steps learn from what `prepare` has made of the same rows
    keeps_initial_weights = False  # for `reference_logprobs`
    stores_reference = False  # whether `reference_examples` are scored before the run, for `reference_sums`
    evaluates_loss: ClassVar[bool] = True
    model_kind: ClassVar[ModelKind] = CAUSAL_LM
    packs_documents: ClassVar[bool] = True  # whether its loss takes the fast path's batches
    evaluation_metrics: ClassVar[tuple[str, ...]] = ()  # beside the loss
    adds_up_over_documents: ClassVar[bool] = False  # an example's loss is the sum of its root segments' own
    defers_failures: ClassVar[bool] = False  # whether its loss calls the user's code, and so may set `failure`

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.frozen: Scorer | None = None  # `teacher_model` or `ref_model`, unless its scores are stored
        self.reward_models: dict[str, ModelReward] = {}  # by name, once they are loaded
        # A rank must see a micro-batch through, or the others would wait for it. The trainer raises this afterwards.
        self.failure: UserCodeError | None = None

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    @abstractmethod
    def count(self, example: Example) -> dict[str, float]:
        """What the example adds to each divisor. They are summed over the whole step, and the first weighs the log."""

    @abstractmethod
    def loss(self, model: Model, batch: Any) -> Sums: ...

    def evaluate(self, model: Model, batch: Any) -> Sums:
        return self.loss(model, batch)

    def prepare(self, rows: Sequence[Example], preparation: Preparation) -> Sequence[Example]:
        """A step's examples, from its rows. They are kept in checkpoints until the step is done.

        An example without a target counts in the divisors and is not computed. Every rank is given all the rows.
        If the user's code raises here, the run is saved as it stands, so change `state` only after calling that code.
        """
        return rows

    def reference_examples(self, rows: Sequence[Example]) -> list[Sequence[Example]]:
        """What `prepare` will ask `reference_sums` for, in the groups in which the model itself will score it."""
        return [rows]

    def check_rows(self, replies: Sequence[Reply]) -> None:  # noqa: B027
        """Before the model loads, with made-up replies to a few rows of a task that `takes_prompts`."""

    @property
    def prepares(self) -> bool:
        return type(self).prepare is not Task.prepare

    @property
    def state(self) -> Mapping[str, Any]:
        """What outlives a step, by name: objects that are tracked as `Run.track` would, and alike on every rank."""
        return {}

    def phases(self, rows: TokenizedDataset) -> Sequence[Phase]:
        return [Phase(rows, learns=True)]

    def made_up(self, lengths: Sequence[int], supervised: float) -> list[Example]:
        """Examples that `loss` takes, with segments of these lengths and that share of targets."""
        examples = []
        for length in lengths:
            ids = np.zeros(length, dtype=np.int64)
            first_target = max(1, length - math.ceil(length * supervised))
            examples.append(Example(ids, np.where(np.arange(length) < first_target, IGNORED, ids), (length,)))
        return examples
