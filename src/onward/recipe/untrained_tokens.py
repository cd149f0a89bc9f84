"""Under LoRA, supervised tokens that the model has never learnt get their rows trained too."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onward import console
from onward.data.cache import CachedTokens
from onward.data.memos import remembered
from onward.models.token_rows import TokenRows
from onward.recipe.inputs import Inputs
from onward.recipe.token_rows import NONE, RowChoice, beyond, spelled

_BLOCK_TOKENS = 2**20


def find_token_rows(inputs: Inputs, kept: TokenRows | None = None) -> TokenRows:
    """All that the job trains. `kept` are those of a stored run, whose checkpoints have room for no others.

    It reads the weights' files, and so downloads them.
    """
    model_spec, settings = inputs.model_spec, inputs.settings
    rows = model_spec.token_rows if kept is None else kept
    if not settings.lora_rank or not model_spec.kind.generates:
        return rows
    choice = RowChoice(model_spec, inputs.tokenizer, settings)
    untrained = choice.untrained(_targets(inputs.data.cached, model_spec.config.get_text_config().vocab_size))
    if kept is None and settings.lora_trainable_tokens != NONE:
        return choice.joined(rows, untrained)
    if frozen := beyond(untrained, rows):
        reason = (
            "the run began without them" if settings.lora_trainable_tokens != NONE else "lora_trainable_tokens is none"
        )
        console.warn(
            f"The model has never learnt {spelled(frozen, inputs.tokenizer)}, which the data supervises, and may "
            f"never write those tokens. Their rows stay frozen, because {reason}. A new run trains them by default."
        )
    return rows


def with_token_rows(inputs: Inputs, rows: TokenRows) -> Inputs:
    return replace(inputs, model_spec=replace(inputs.model_spec, token_rows=rows))


def _targets(entries: Sequence[CachedTokens], size: int) -> list[int]:
    found: set[int] = set()
    for entry in entries:
        scan = functools.partial(_targets_of, entry, size)
        found.update(remembered("targets", entry.token_fingerprint, scan, size=len(entry.tokens)))
    return sorted(found)


def _targets_of(entry: CachedTokens, size: int) -> list[int]:
    is_target = np.zeros(size, dtype=bool)
    labels = entry.labels if len(entry.labels) else entry.tokens  # all of a plain text is learnt
    for start in range(0, len(labels), _BLOCK_TOKENS):
        block = labels[start : start + _BLOCK_TOKENS]
        is_target[block[block >= 0]] = True
    return np.flatnonzero(is_target).tolist()
