"""Two objectives that onward does not have, written against its seams alone. Each takes the place of `lm`."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from onward.engine.examples import IGNORED, Example, count_targets
from onward.engine.metrics import Extreme, Mean
from onward.models.files import find_files
from onward.models.stock import StockLanguageModel
from onward.tasks import TASKS
from onward.tasks.base import Phase, Sums, Task

BETA = 0.3


def prompt_and_reply(row):
    first_target = int(np.argmax(row.labels != IGNORED))
    return row.input_ids[:first_target], row.input_ids[first_target:]


def tree(prompt, replies, **extras):
    """The prompt stands once, and each reply is a child of it."""
    labels = np.concatenate([np.full(len(prompt), IGNORED), *replies])
    lengths = tuple(map(len, (prompt, *replies)))
    return Example(np.concatenate([prompt, *replies]), labels, lengths, (None, *[0] * len(replies)), extras=extras)


@dataclass
class Mapped:
    """The examples that a task will make of its rows, for the planner."""

    rows: object
    make: object
    fingerprint = "toy"

    @functools.cached_property
    def lengths(self):
        return np.array([len(self[index].input_ids) for index in range(len(self))])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.make(self.rows[index])


def pair_of(row):
    """The row's reply is chosen over the same reply backwards."""
    prompt, reply = prompt_and_reply(row)
    return tree(prompt, [reply, reply[:0:-1].copy()], reference=0.0)


class SigmoidDpo(Task):
    """Its reference model lies beside the trained one, in a folder named `reference`."""

    formats = TASKS["lm"].formats
    evaluation_metrics = ("margin",)

    @functools.cached_property
    def reference_folder(self):
        return find_files("model", f"{self.settings.model}/../reference")

    @functools.cached_property
    def reference(self):
        return StockLanguageModel(AutoModelForCausalLM.from_pretrained(self.reference_folder.folder))

    def prepare(self, rows, preparation):
        pairs = [pair_of(row) for row in rows]
        margins = _margins(self.reference, self.reference.collate(pairs)).tolist()
        return [replace(pair, extras={"reference": margin}) for pair, margin in zip(pairs, margins, strict=True)]

    def count(self, example):
        return {"pairs": 1}

    def loss(self, model, batch):
        margins = BETA * (_margins(model, batch) - batch.column("reference"))
        return Sums({"pairs": -logsigmoid(margins).sum()}, {"margin": Mean(margins.detach().sum(), len(margins))})

    def phases(self, rows):
        pairs = Mapped(rows, pair_of)
        return [Phase(pairs, learns=False), Phase(pairs, learns=True)]

    def made_up(self, lengths, supervised):
        thirds = [np.array_split(np.zeros(max(3, length), dtype=np.int64), 3) for length in lengths]
        return [tree(prompt, replies, reference=0.0) for prompt, *replies in thirds]


def _margins(model, batch):
    _, chosen, rejected = batch.sum_by_segment(model.score(batch).logprobs).view(-1, 3).unbind(1)
    return chosen - rejected


class LowBytes(Task):
    """Samples two replies to each prompt, and is rewarded for tokens below 128, against a running baseline."""

    formats = TASKS["lm"].formats
    REPLY_TOKENS, TEMPERATURE, EMPTY_STEP = 4, 0.9, 3

    def __init__(self, settings):
        super().__init__(settings)
        self.baseline = {"reward": 0.5}

    @property
    def state(self):
        return {"baseline": self.baseline}

    def prepare(self, rows, preparation):
        torch.manual_seed(preparation.step or 0)
        examples = []
        for prompt, _ in map(prompt_and_reply, rows):
            options = {"max_new_tokens": self.REPLY_TOKENS, "min_new_tokens": self.REPLY_TOKENS, "pad_token_id": 0}
            options |= {"do_sample": True, "top_k": 0, "temperature": self.TEMPERATURE, "num_return_sequences": 2}
            replies = preparation.model.generate(torch.tensor(prompt)[None], **options)[:, len(prompt) :].numpy()
            examples.append(tree(prompt, list(replies), rewards=np.repeat((replies < 128).mean(1), self.REPLY_TOKENS)))
        if preparation.step == self.EMPTY_STEP:
            return [replace(example, labels=np.full_like(example.labels, IGNORED)) for example in examples]
        baseline, old = self.baseline["reward"], preparation.logprobs(examples, self.TEMPERATURE)
        if preparation.step:
            self.baseline["reward"] = float(baseline + np.mean([one.extras["rewards"] for one in examples])) / 2
        return [
            replace(example, extras={**example.extras, "advantages": example.extras["rewards"] - baseline, "old": own})
            for example, own in zip(examples, old, strict=True)
        ]

    def count(self, example):
        return {"targets": count_targets(example)}

    def loss(self, model, batch):
        logprobs = model.score(batch, temperature=self.TEMPERATURE).logprobs
        ratios = (logprobs - batch.column("old").flatten()).exp()
        metrics = {
            "reward": Mean(batch.column("rewards").sum(), batch.target_count),
            "largest_ratio": Extreme(ratios.detach().max(), "max"),
        }
        return Sums({"targets": -(ratios * batch.column("advantages").flatten()).sum()}, metrics)

    def phases(self, rows):
        return [Phase(Mapped(rows, lambda row: self._group(prompt_and_reply(row)[0])), learns=True)]

    def made_up(self, lengths, supervised):
        return [self._group(np.zeros(max(1, length - 2 * self.REPLY_TOKENS), dtype=np.int64)) for length in lengths]

    def _group(self, prompt):
        reply, zeros = np.zeros(self.REPLY_TOKENS, dtype=np.int64), np.zeros(2 * self.REPLY_TOKENS)
        return tree(prompt, [reply, reply], rewards=zeros, advantages=zeros, old=zeros)
