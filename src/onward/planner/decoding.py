"""The room for generating. It is what the plan for training leaves, so generating never changes that plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onward.console import format_bytes
from onward.errors import InputError
from onward.generation.decoder import MOST_ROWS, footprint_of
from onward.generation.ranks import WeightsMode
from onward.memory import watchdog
from onward.models.loading import quiet_transformers, transformer_blocks
from onward.planner.process_memory import runtime_bytes
from onward.recipe.generation import DecodingNeed, decoding_need
from onward.recipe.inputs import Inputs
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.units import format_size

KIND = "generation"  # in a plan's prediction: what generating takes beyond a micro-batch
LOCKSTEP = "the whole weights do not fit, so the ranks gather each block for every token, which is slow"
_TRANSIENT = ("activations", "loss")
_FRAGMENTATION = 1.15
_ROWS_WORTH_GATHERING = 8  # with room for fewer, a whole batch in lockstep is likely to be quicker


@dataclass(frozen=True)
class DecodingPlan:
    room: int = 0  # for a batch's cache and activations
    weights: WeightsMode = "whole"
    beyond_training: int = 0  # bytes
    reason: str = ""
    spare: int = 0  # all that the budget leaves, which a callback's single row may take
    least_budget: int = 0  # for a single row
    refusal: InputError | None = None


def plan_decoding(
    inputs: Inputs, choices: RuntimeConfig, predicted: Mapping[str, int], budget: int, ranks: int
) -> DecodingPlan:
    """A pure function of the plan and the data, so a resume decodes the same batches."""
    transient = sum(predicted[kind] for kind in _TRANSIENT)
    need = decoding_need(inputs)
    if need is None and not inputs.settings.callbacks:
        return DecodingPlan(transient, "lockstep" if choices.parallel == "fsdp" else "whole")
    held = sum(size for kind, size in predicted.items() if kind not in (*_TRANSIENT, "runtime", KIND))
    held += runtime_bytes(inputs, choices) + watchdog.MARGIN
    if need is None:
        return _for_callbacks(inputs, choices, transient, budget - held)
    rows = min(math.ceil(need.rows / ranks), MOST_ROWS.get(choices.device, MOST_ROWS["cpu"]))
    footprint = footprint_of(
        inputs.model_spec.config, choices.dtype, need.prompt + need.completion, fast_path=choices.fast_path
    )

    def taken_by(count: int) -> int:
        return math.ceil(_FRAGMENTATION * footprint.bytes_for(count, need.prompt, need.completion))

    weights: WeightsMode = "whole"
    gathered = 0
    if choices.parallel == "fsdp":
        blocks = _block_bytes(inputs, choices)
        has_room = held + blocks + taken_by(min(rows, _ROWS_WORTH_GATHERING)) <= budget
        weights, gathered = ("gathered", blocks) if has_room else ("lockstep", 0)
    fitting = [count for count in range(1, rows + 1) if held + gathered + taken_by(count) <= budget]
    if not fitting:
        least = held + taken_by(1)
        return DecodingPlan(least_budget=least, refusal=_refusal(need, least, budget))
    reason = f"up to {fitting[-1]} rows at once, of {need.prompt:,} + {need.completion:,} tokens"
    if weights == "gathered":
        reason += f", on {format_bytes(gathered)} of weights that are gathered once"
    elif weights == "lockstep":
        reason += f"; {LOCKSTEP}"
    room = footprint.bytes_for(fitting[-1], need.prompt, need.completion)
    return DecodingPlan(room, weights, max(0, gathered + room - transient), reason, budget - held - gathered)


def _for_callbacks(inputs: Inputs, choices: RuntimeConfig, room: int, spare: int) -> DecodingPlan:
    """What they will ask for is not known, so their batches take the place of a micro-batch."""
    if choices.parallel != "fsdp":
        return DecodingPlan(room, "whole", spare=spare)
    beside_blocks = spare - _block_bytes(inputs, choices)
    if beside_blocks < _FRAGMENTATION * room:
        return DecodingPlan(room, "lockstep", spare=spare)
    return DecodingPlan(room, "gathered", spare=beside_blocks)


def _block_bytes(inputs: Inputs, choices: RuntimeConfig) -> int:
    with quiet_transformers():
        blocks = transformer_blocks(inputs.model_spec.skeleton())
    count = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    widths = sum(sum(parameter.shape) for block in blocks for parameter in block.parameters() if parameter.dim() == 2)
    return (count + inputs.settings.lora_rank * widths) * choices.dtype.itemsize


def _refusal(need: DecodingNeed, least: int, budget: int) -> InputError:
    return InputError(
        f"To write one reply of {need.completion:,} tokens after a prompt of {need.prompt:,}, this job needs a "
        f"memory_budget of at least {format_size(least)}, and has {format_bytes(budget)}.",
        "Lower max_completion_length, or raise memory_budget.",
    )
