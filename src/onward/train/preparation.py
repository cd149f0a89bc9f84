"""What a task may ask for while it prepares a step: scores, samples and rewards, shared out over the ranks."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onward.engine.examples import Example, count_targets
from onward.engine.metrics import Metric, StoredMetric
from onward.engine.seeds import derive_seed
from onward.generation.scoring import Reply, ReplyScorer, ReplyScores
from onward.models.scores import Scorer
from onward.train.generation import Generation

if TYPE_CHECKING:
    from onward.train.steps import Batcher


@dataclass
class StepPreparation:
    _batcher: "Batcher"
    step: int | None
    metrics: dict[str, Metric] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)  # for `completions.jsonl`

    @property
    def model(self) -> Any:
        return self._batcher.objective.model

    @property
    def _generation(self) -> Generation:
        assert self._batcher.generation is not None
        return self._batcher.generation

    def log(self, metrics: Mapping[str, Metric]) -> None:
        self.metrics.update(metrics)

    def record(self, replies: Sequence[Reply], columns: Mapping[str, Sequence[Any]]) -> None:
        for place, (question, completion, text) in enumerate(replies):
            own: dict[str, Any] = {
                "step": self.step,
                "prompt_ids": list(question.prompt_ids),
                "completion_ids": completion.token_ids,
            }
            own |= {"prompt": question.prompt, "completion": text, "finished": completion.finished}
            self.samples.append(own | {name: values[place] for name, values in columns.items() if name not in own})

    def logprobs(
        self,
        examples: Sequence[Example],
        temperature: float = 1.0,
        *,
        scorer: Scorer | None = None,
        between: Callable[[], None] | None = None,
    ) -> list[np.ndarray]:
        """`scorer` is a frozen model, to ask in place of the trained one. `between` follows each micro-batch."""
        batcher, found = self._batcher, dict[int, np.ndarray]()
        for batch, places in batcher.batches(batcher.of_examples(examples)):
            if scorer:
                scores = scorer.score(batch, temperature=temperature)
            else:
                scores = batcher.objective(batch, ask=lambda own, batch: own.score(batch, temperature=temperature))
            if between:
                between()
            if places:
                ends = list(itertools.accumulate(count_targets(examples[place]) for place in places))
                found.update(zip(places, np.split(scores.logprobs.cpu().numpy(), ends[:-1]), strict=True))
        every = {place: values for one in batcher.world.gather(found) for place, values in one.items()}
        return [every[place] for place in range(len(examples))]

    def reference_logprobs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        if frozen := self._batcher.objective.task.frozen:
            return self.logprobs(examples, temperature, scorer=frozen)
        assert self._batcher.initial_weights is not None, "the task sets keeps_initial_weights"
        with self._batcher.initial_weights.in_place():
            return self.logprobs(examples, temperature)

    def reference_sums(self, examples: Sequence[Example]) -> list[list[float]]:
        assert self._batcher.reference is not None, "the task sets stores_reference"
        return self._batcher.reference.of(examples)

    def sample(self, rows: Sequence[Example], count: int) -> list[Reply]:
        generation = self._generation
        settings, asked = generation.inputs.settings, list(map(generation.questions.of_example, rows))
        sampling = replace(
            generation.greedy, temperature=settings.temperature or 1.0, top_p=settings.top_p, top_k=settings.top_k
        )
        questions = [question for question in asked if question for _ in range(count)]
        # Every evaluation draws alike, so that two of them differ by the model alone.
        seeds = [
            derive_seed(settings.seed, "sample", self.step or 0, *divmod(place, count))
            for place in range(len(questions))
        ]
        return generation.replies(questions, seeds, sampling)

    def score(self, scorer: ReplyScorer, replies: Sequence[Reply], group: int) -> ReplyScores:
        return self._generation.scores(scorer, replies, group)


@dataclass
class PreparedStep:
    """What the task made of the rows of the step in progress. A resume within the step does not make it again."""

    step: int = 0
    examples: Sequence[Example] = ()
    metrics: Mapping[str, StoredMetric] = field(default_factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()  # until they are written

    def state_dict(self) -> dict[str, Any]:
        examples = [{**vars(example), "extras": dict(example.extras)} for example in self.examples]
        samples = json.dumps(self.samples, default=str)
        return {"step": self.step, "examples": examples, "metrics": dict(self.metrics), "samples": samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.examples = state["step"], [Example(**example) for example in state["examples"]]
        self.metrics, self.samples = state["metrics"], json.loads(state["samples"])

    def become(self, other: "PreparedStep") -> None:
        """In place, since the checkpoint's registry holds this object."""
        vars(self).update(vars(other))
