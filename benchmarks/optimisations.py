"""What each optimisation gains on a CPU: a step's time without it, over the time with all of them.

    python benchmarks/optimisations.py --data gsm8k_train.jsonl

A shared machine changes its speed within seconds. So the model is a fifteenth of the benchmark job's, in blocks and in
vocabulary, a variant and the unchanged model take steps in turn, and the figure is the median of their ratios.
"""

import argparse
import contextlib
import dataclasses
import time
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from onward.core.examples import IGNORED, Example
from onward.core.protocols import Loss
from onward.core.split import ByTokens
from onward.core.world import World
from onward.memory.allocator import Allocator, set_allocator
from onward.models.fast import attention, loss, objective, pointwise, products, regions
from onward.models.fast.layout import Layout
from onward.plan.hardware import choose_precision
from onward.plan.search import first_choices
from onward.recipe import optimizers
from onward.recipe.build import assemble
from onward.recipe.inputs import load_inputs
from onward.settings.load import load_settings
from speed_jobs import JOBS

SHRINK = 15


@dataclasses.dataclass
class Variant:
    patch: tuple[Any, str, Any] | None = None
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)
    pads: bool = False


def all_logits(self, batch, scale):
    self._predictors = batch.predictors
    inputs = {"input_ids": batch.input_ids[None], "position_ids": batch.position_ids[None], "use_cache": False}
    logits = self.model(**inputs, layout=Layout(batch.document_lengths, batch.input_ids.device)).logits[0]
    labels = torch.full_like(batch.input_ids, IGNORED).index_copy(0, batch.predictors, batch.targets)
    summed = functional.cross_entropy(logits.float(), labels, reduction="sum")
    return Loss(summed * scale, summed.detach(), None)


def variants(precision: str) -> dict[str, Variant]:
    model = objective.FastLanguageModel
    every = {
        "nothing changed": Variant(),
        "padded in fours of like length": Variant(pads=True),
        "attention over the whole pass": Variant((objective, "Layout", lambda ls, on: Layout((sum(ls),), on))),
        "all logits, and autograd's loss": Variant((model, "forward", all_logits)),
        "the whole vocabulary at once": Variant((loss, "CPU_BLOCK_WORDS", 2**30)),
        "the last MLP on every position": Variant((model, "_on_predictors", lambda _, forward, rows: forward(rows))),
        "weight gradients through autograd": Variant((objective, "add_gradients_in_place", lambda decoder: None)),
        "stock norms": Variant((pointwise, "_normalise", regions.normalise)),
        "stock rotary embedding": Variant((pointwise, "_rotate", regions.rotate)),
        "stock gated activation": Variant((pointwise, "_gated", regions.gated)),
        "clipping in a sweep of its own": Variant((optimizers, "_takes_divisor", lambda gradient: False)),
        "passes of 768 tokens": Variant(choices={"micro_batch_tokens": 768}),
        "compiled": Variant(choices={"compile": True}),
    }
    if precision == "fp32":
        swapped = not products._onednn_is_faster_in_fp32()
        every["the fused attention kernel"] = Variant((attention, "_triangles_suit", lambda *_: False))
        every[f"products by {'oneDNN' if swapped else 'MKL'}"] = Variant(
            (products, "_onednn_is_faster_in_fp32", lambda: swapped)
        )
    return every


def padded(examples: list[Example]) -> list[Example]:
    examples, result = sorted(examples, key=lambda example: -len(example.labels)), []
    for place, example in enumerate(examples):
        length = len(examples[place // 4 * 4].labels)
        more = (0, length - len(example.labels))
        labels = np.pad(example.labels, more, constant_values=IGNORED)
        result.append(Example(np.pad(example.input_ids, more), labels, (length,)))
    return result


def stepper(variant: Variant, inputs, base, examples: list[Example]):
    """A function that takes one step, and gives its seconds."""
    choices, examples = dataclasses.replace(base, **variant.choices), padded(examples) if variant.pads else examples
    patched = mock.patch.object(*variant.patch) if variant.patch else contextlib.nullcontext()
    with patched:
        learner = assemble(inputs.blueprint.random(), [], inputs.settings, choices, World(), torch.device("cpu"))
    split = ByTokens(choices.micro_batch_tokens, np.array([len(example.labels) for example in examples]))
    batches = [learner.objective.collate([examples[i] for i in group]) for (group,) in split(range(len(examples)), 1)]

    def step() -> float:
        with patched:
            began = time.perf_counter()
            for batch in batches:
                learner.method.accumulate(batch, 1 / batch.target_count, 1)
            learner.method.apply(learner.optimizers, 1e-5, 0.5 / learner.method.reduce(1), 1)
            learner.method.clear()
            return time.perf_counter() - began

    step()
    return step


def under(allocator: Allocator, step) -> float:
    """The first step after a change of allocator only fills the heap again."""
    set_allocator(allocator)
    step()
    return step()


def report(name: str, ratios: list[float]) -> None:
    low, middle, high = np.percentile(ratios, (25, 50, 75)) - 1
    print(f"{name:36} {middle:+7.1%}   (quartiles {low:+.1%} and {high:+.1%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="GSM8K's training set, as JSON lines")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--turns", type=int, default=13)
    options, job = parser.parse_args(), JOBS["gsm8k"]
    given = {"model": job.model, "data": options.data, "precision": options.precision, "max_samples": job.batch_size}
    inputs = load_inputs(load_settings(None, given))
    config, precision = inputs.blueprint.config, choose_precision(inputs.settings, "cpu")[0]
    config.num_hidden_layers //= SHRINK
    config.vocab_size = -(-config.vocab_size // SHRINK)
    examples = [
        Example(e.input_ids // SHRINK, np.where(e.labels == IGNORED, IGNORED, e.labels // SHRINK), e.document_lengths)
        for e in (inputs.data.source[index] for index in range(job.batch_size))
    ]
    base = first_choices(inputs.settings, "cpu", precision, fast_path=True, compiled=False)

    set_allocator("keep")
    print(f"{precision}, {sum(len(example.labels) for example in examples):,} tokens a step")
    unchanged, turns = stepper(Variant(), inputs, base, examples), range(options.turns)
    for name, variant in variants(precision).items():
        step = stepper(variant, inputs, base, examples)
        report(name, [step() / unchanged() for _ in turns])
    report("malloc as it comes", [under("system", unchanged) / under("keep", unchanged) for _ in turns])


if __name__ == "__main__":
    main()
