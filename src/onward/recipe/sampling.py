"""The order of a job's examples, its micro-batches and its length."""

import math

from onward.data.prepare import DatasetPart
from onward.engine.microbatch import BatchSplitter, ByPaddedTokens, ByTokens
from onward.engine.sampler import Sampler
from onward.recipe.inputs import Inputs
from onward.schedules import Schedule, count_of_steps
from onward.settings.schema import ResolvedSettings, Settings


def example_sampler(inputs: Inputs) -> Sampler:
    parts = inputs.data.train
    weights = tuple(part.weight for part in parts if part.weight) if len(parts) > 1 else ()
    sizes = tuple(len(part.source) for part in parts)
    full_steps = bool(weights or inputs.settings.tokens_per_step)
    return Sampler(sizes, inputs.settings.seed, weights or None, full_steps=full_steps)


def step_examples(settings: ResolvedSettings) -> int:
    return settings.examples_per_step(settings.max_length)


def micro_batch_splitter(inputs: Inputs, most_tokens: int) -> BatchSplitter:
    return ByTokens(most_tokens) if inputs.model_spec.kind.generates else ByPaddedTokens(most_tokens)


def total_steps(inputs: Inputs, step: int = 0, position: int = 0, tokens_seen: int = 0) -> int:
    """From a step boundary on, so that the answer also holds after an accepted change of batch size or data."""
    settings, order = inputs.settings, example_sampler(inputs)
    if settings.max_steps:
        return settings.max_steps
    if settings.max_train_tokens and settings.tokens_per_step:
        return math.ceil(settings.max_train_tokens / settings.tokens_per_step)
    if settings.max_train_tokens:
        end = order.position_after_tokens(position, settings.max_train_tokens - tokens_seen, inputs.data.source.lengths)
    else:
        end = math.ceil(round((settings.num_train_epochs or 1) * order.size, 6))
    uses = inputs.task.steps_per_preparation
    return step - step % uses + uses * order.steps_between(position, end, step_examples(settings))


def times_seen(inputs: Inputs, steps: int) -> list[tuple[DatasetPart, float]]:
    """How often that many steps go through each entry of `data`."""
    order, batch = example_sampler(inputs), step_examples(inputs.settings)
    steps = math.ceil(steps / inputs.task.steps_per_preparation)
    epochs, rest = divmod(steps, order.steps_between(0, order.size, batch))
    examples = steps * batch if order.full_steps else epochs * order.size + rest * batch
    return list(zip(inputs.data.train, order.times_seen(examples), strict=True))


def lr_schedule(settings: Settings, steps: int) -> Schedule:
    warmup, decay = (count_of_steps(count or 0, steps) for count in (settings.warmup_steps, settings.decay_steps))
    if steps == 1 and settings.warmup_steps < 1:
        warmup = 0  # rounded up, it would give the only step a learning rate of 0
    return Schedule(
        settings.lr_scheduler_type, settings.peak_learning_rate, steps, warmup, settings.min_lr_ratio, decay
    )
