"""What the tasks that learn from the model's own replies have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from onward.data.formats.catalogue import WITH_PROMPTS
from onward.engine.examples import IGNORED, Example, TokenizedDataset
from onward.engine.metrics import Extreme, Mean, Metric
from onward.generation.scoring import Reply
from onward.tasks.base import Phase, Preparation, Task


class OnPolicyTask(Task):
    formats = WITH_PROMPTS
    takes_prompts = True

    @property
    def temperature(self) -> float:
        """Of the decoder and of the loss alike."""
        return self.settings.temperature or 1.0

    def sample(self, rows: Sequence[Example], preparation: Preparation) -> list[Reply]:
        """Group by group."""
        replies = preparation.sample(rows, self.samples_per_row)
        preparation.log(_figures(replies))
        return replies

    def phases(self, rows: TokenizedDataset) -> Sequence[Phase]:
        longest = WithLongestReply(rows, self.settings.completion_limit)
        return [Phase(longest, learns=True, examples_per_row=self.samples_per_row)]


def example_of(reply: Reply) -> Example:
    return _joined(np.array(reply.question.prompt_ids), np.array(reply.completion.token_ids))


def _joined(prompt: NDArray[np.int64], completion: NDArray[np.int64]) -> Example:
    labels = np.concatenate([np.full(len(prompt), IGNORED), completion])
    return Example(np.concatenate([prompt, completion]), labels, (len(labels),))


@dataclass(frozen=True)
class WithLongestReply:
    """The prompts as the planner must take them, so that a run that starts does not run out as its replies grow."""

    prompts: TokenizedDataset
    limit: int

    @property
    def fingerprint(self) -> str:
        return self.prompts.fingerprint

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.asarray(self.prompts.lengths) + self.limit

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> Example:
        return _joined(self.prompts[index].input_ids, np.zeros(self.limit, dtype=np.int64))


def _figures(replies: Sequence[Reply]) -> dict[str, Metric]:
    completions = [reply.completion for reply in replies]
    lengths = [len(one.token_ids) for one in completions]
    ended = [len(one.token_ids) for one in completions if one.finished]
    figures: dict[str, Metric] = {
        "completions/clipped_ratio": Mean(len(lengths) - len(ended), len(lengths)),
        "entropy": Mean(sum(one.entropy for one in completions), sum(lengths)),
    }
    for name, values in (("length", lengths), ("terminated_length", ended)):
        if values:
            figures[f"completions/mean_{name}"] = Mean(sum(values), len(values))
            figures[f"completions/min_{name}"] = Extreme(min(values), "min")
            figures[f"completions/max_{name}"] = Extreme(max(values), "max")
    return figures
