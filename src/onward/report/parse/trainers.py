"""What a name means in one trainer's logs, where it means something else, or nothing, in others."""

from dataclasses import replace

import numpy as np

from onward.report.parse.columns import Column
from onward.report.parse.names import LINGUA_EVALUATION, OTHER, ROUTINE, Meaning, plain

_MEMORY_GIB = Meaning("memory", scale=2**30)
_RESERVED_GIB = Meaning("reserved_memory", scale=2**30)
_LITGPT_TABLE = ("iter", "iter time", "total tokens")

# The names by which a trainer's log is recognised -> the meanings there. Names are spelled as in `names.SPELLINGS`.
MEANINGS: dict[tuple[str, ...], dict[str, Meaning]] = {
    # Lingua. `acc` counts micro-batches within the step, and `iter` is the time of one of them.
    ("acc", "wps", "flops"): {"acc": ROUTINE, "iter": OTHER, "grad": Meaning("grad_norm")},
    ("acc step", "speed wps"): {"acc step": ROUTINE},
    # LitGPT. `val` repeats the last evaluation on every line, and a GB is 10^9 bytes.
    ("loss train", "iter", "step"): {
        "val": ROUTINE,
        "memory used gb": Meaning("memory", scale=1e9),
    },
    _LITGPT_TABLE: {
        "items per sec": Meaning("tokens_per_second"),
        "device items per sec": Meaning("tokens_per_second_per_device"),
        "iter time": Meaning("step_seconds", scale=1),
        "time": Meaning("seconds", scale=1),
    },
    # LLaMA-Factory
    ("current steps", "percentage"): {
        "throughput": Meaning("tokens_per_second"),
        "vram allocated": _MEMORY_GIB,
        "vram reserved": _RESERVED_GIB,
    },
    # Megatron
    ("lm loss", "max allocated", "max reserved"): {
        "max allocated": Meaning("memory", scale=2**20),
        "max reserved": Meaning("reserved_memory", scale=2**20),
        "allocated": ROUTINE,
        "reserved": ROUTINE,
    },
    # ms-swift
    ("global step max steps",): {"memory gib": _RESERVED_GIB, "memory": ROUTINE},
    # torchtitan
    ("tps", "tflops", "memory gib"): {"memory gib": _RESERVED_GIB},
    # torchtune
    ("peak memory active", "peak memory alloc"): {
        "peak memory alloc": _MEMORY_GIB,
        "peak memory active": replace(_MEMORY_GIB, rank=1),
        "peak memory reserved": _RESERVED_GIB,
    },
}


def with_their_meanings(columns: list[Column]) -> list[Column]:
    names = [plain(column.name) for column in columns]
    meanings: dict[str, Meaning] = {}
    for signs, its_own in MEANINGS.items():
        if set(signs) <= set(names):
            meanings |= its_own
    columns = [
        _as_a_loss(replace(column, meaning=meanings.get(name, column.meaning)))
        for column, name in zip(columns, names, strict=True)
    ]
    if "val" in meanings and not any(column.meaning.field == "eval_loss" for column in columns):
        return [_where_new(column) if plain(column.name) == "val" else column for column in columns]
    return columns


def _where_new(repeated: Column) -> Column:
    """Without LitGPT's own lines for evaluations, each shows only as a new value of `val`."""
    if not len(repeated):
        return repeated
    is_new = np.concatenate([[True], repeated.values[1:] != repeated.values[:-1]])
    return replace(repeated, meaning=Meaning("eval_loss")).where(is_new)


def _as_a_loss(column: Column) -> Column:
    """What Lingua calls `nll` is the log-likelihood itself, below zero."""
    return replace(column, values=np.abs(column.values)) if column.name.endswith(LINGUA_EVALUATION) else column


def in_optimizer_steps(columns: list[Column], format: str) -> tuple[list[Column], list[str]]:
    """LitGPT has a `step` and an `iter`, which counts micro-batches. Its evaluations and times go by `iter`."""
    named = {plain(column.name): column for column in columns if len(column)}
    if "iter" not in named or "step" not in named or named["iter"].meaning.field != "step":
        return columns, []
    steps = named["step"]
    # As the step of its event files, it gives `iter` or `iter - 1`.
    counter = named["global step"] if format == "tensorboard_events" else named["iter"]
    counts = counter.at(steps.places)
    for offset in (0, 1):
        shared = np.isfinite(counts) & (steps.values > 0)
        accumulated = ((counts[shared] + offset) // steps.values[shared]).min(initial=np.inf)
        if 1 < accumulated < np.inf and ((counts[shared] + offset) // accumulated == steps.values[shared]).all():
            counted = replace(counter, values=(counter.values + offset) // accumulated)
            return [counted if one is counter else _by_step(one, counted, accumulated) for one in columns], []
    if format == "table" and set(_LITGPT_TABLE) <= set(named):
        return columns, ["LitGPT's table has no optimizer steps, so each step here is one micro-batch."]
    return columns, []


def _by_step(column: Column, counted: Column, accumulated: float) -> Column:
    if column.meaning.field == "loss":
        # Each micro-batch of a step may have a line, which is not a restart.
        return column.where(np.diff(counted.at(column.places), append=np.inf) != 0)
    if column.meaning.field == "step_seconds" and "iter" in column.name:
        return replace(column, values=column.values * accumulated)
    return column
