"""The runs of a comparison: one for each method and seed, alike in all else."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward import console
from onward.errors import InputError
from onward.settings.compatibility import FORWARD_ONLY, check_compatible
from onward.settings.schema import Settings

METHODS: dict[str, dict[str, Any]] = {
    "bp": {"gradient_method": "bp", "activation_checkpointing": "none"},
    "bp_checkpoint": {"gradient_method": "bp", "activation_checkpointing": "full"},
    "fmad": {"gradient_method": "fmad", "activation_checkpointing": "none"},
    "zo": {"gradient_method": "zo", "activation_checkpointing": "none"},
}
_ONE_RANK = {"nproc_per_node": 1, "nnodes": 1, "node_rank": None, "rdzv_endpoint": None}


@dataclass(frozen=True)
class Trial:
    label: str  # the method, with its own learning rate if it has one: `zo@0.001`
    settings: Settings

    @property
    def folder(self) -> Path:
        return Path(self.settings.output_dir)


def comparison_folder(settings: Settings) -> Path:
    return Path(settings.output_dir) / "compare"


def make_trials(settings: Settings, methods: str, seeds: str | None) -> list[Trial]:
    """`methods` and `seeds` are comma-separated, as the user wrote them."""
    _check_comparable(settings)
    variants = [_variant(word, settings) for word in _words("--methods", methods)]
    numbers = [settings.seed] if seeds is None else [_seed(word) for word in _words("--seeds", seeds)]
    _refuse_repeats("--methods", [label for label, _ in variants])
    _refuse_repeats("--seeds", numbers)
    common: dict[str, Any] = {**_ONE_RANK, "compile": False, "logging_steps": settings.eval_steps}
    if settings.remote_dir:
        console.warn("A comparison is not mirrored, so remote_dir is left as it is.")
        common["remote_dir"] = None
    if settings.precision == "auto" and any(own["gradient_method"] in FORWARD_ONLY for _, own in variants):
        common["precision"] = "fp32"
    trials = []
    for seed in numbers:
        for label, own in variants:
            name = f"{label}-seed-{seed}"
            place = {
                "output_dir": str(comparison_folder(settings) / "runs" / name),
                "run_name": f"{settings.run_name}-{name}" if settings.run_name else name,
            }
            trials.append(Trial(label, settings.model_copy(update=common | own | place | {"seed": seed})))
            check_compatible(trials[-1].settings)
    if settings.nproc_per_node * settings.nnodes > 1:
        console.warn("Each method runs on one rank, with the same batches as on several.")
    return trials


def _check_comparable(settings: Settings) -> None:
    if not (settings.eval_data or settings.eval_fraction):
        raise InputError("A comparison needs held-out data.", "Give eval_data, or eval_fraction such as 0.1.")
    if settings.compile is True:
        raise InputError("compile: true hides operations from the count of FLOPs and memory.", "Use --compile auto.")
    if settings.resume_from_checkpoint:
        raise InputError(
            "resume_from_checkpoint holds one method's state, and a comparison starts all from `model`.",
            "Write the checkpoint as a model with `onward export`, and give that as model.",
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("onward compare starts its own processes.", "Run it without torchrun.")


def _words(option: str, text: str) -> list[str]:
    if words := [word.strip() for word in text.split(",") if word.strip()]:
        return words
    raise InputError(f"{option} is empty.", "Give a comma-separated list, or leave it out.")


def _variant(word: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    method, has_rate, written = word.lower().partition("@")
    if method not in METHODS:
        raise InputError(
            f"--methods does not take {word!r}.",
            f"Use: {', '.join(METHODS)}. A learning rate may follow, as in zo@1e-3.",
        )
    own = dict(METHODS[method])
    share = settings.activation_checkpointing
    if method == "bp_checkpoint" and not isinstance(share, str) and share > 0:
        own["activation_checkpointing"] = share
    if not has_rate:
        return method, own
    try:
        rate = float(written)
    except ValueError:
        rate = math.nan
    if not 0 <= rate < math.inf:
        raise InputError(
            f"--methods: the learning rate in {word!r} is not a number of 0 or more.", f"Write it as {method}@1e-3."
        )
    return f"{method}@{abs(rate):g}", own | {"learning_rate": abs(rate)}


def _seed(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 20):
        raise InputError(f"--seeds does not take {word!r}.", "Give whole numbers, such as 0,1,2.")
    return int(word)


def _refuse_repeats(option: str, values: Sequence[object]) -> None:
    for value in values:
        if values.count(value) > 1:
            raise InputError(f"{option} has {value} twice.", "Keep one.")
