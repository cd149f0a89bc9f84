"""`freeze`: the parameters that the user keeps as they are."""

from collections.abc import Sequence, Set
from typing import Any

from torch import nn

from onward.errors import InputError
from onward.models.name_patterns import matches
from onward.models.token_rows import has_trained_rows
from onward.models.wrappers import names_in_towers


def freeze(model: Any, patterns: Sequence[str], new_weights: Sequence[str] = ()) -> set[nn.Parameter]:
    """Returns the parameters that the patterns name. A tied one answers to either of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in (*named, *names_in_towers(model))):
            raise InputError(
                f"freeze: no parameter's name has {pattern} in it.",
                f"Give whole parts of a name, with * for any text. The names look like {list(named)[len(named) // 2]}.",
            )
    if random := [name for name in new_weights if matches(name, patterns)]:
        raise InputError(f"freeze takes in {random[0]}, which starts at random.", "Narrow its patterns.")
    frozen = {parameter for name, parameter in named.items() if matches(name, patterns)}
    for parameter in frozen:
        parameter.requires_grad_(False)
    return frozen


def check_frozen(model: Any, frozen: Set[nn.Parameter]) -> None:
    """For a model that has its adapters. peft trains copies of some weights, whatever the originals say."""
    for name, module in model.named_modules():
        is_copied = hasattr(module, "modules_to_save") or has_trained_rows(module)
        if is_copied and any(parameter in frozen for parameter in module.parameters()):
            raise InputError(
                f"freeze takes in {name}, which trains beside the adapter, whole or in some rows.",
                "Narrow its patterns, take it out of lora_modules_to_save, or set lora_trainable_tokens to none.",
            )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("freeze leaves nothing to train.", "Narrow its patterns.")
