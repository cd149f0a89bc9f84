"""Makes a job's plan, or takes over that of an earlier start."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from onward.core.environment import describe_environment
from onward.models.loading import transformer_blocks
from onward.plan import hardware, paths
from onward.recipe.choices import Choices
from onward.recipe.inputs import Inputs
from onward.settings.schema import RoundingSettings

_RENDEZVOUS_KEYS = ("nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint")


@dataclass(frozen=True)
class Plan:
    choices: Choices
    reasons: dict[str, str]  # by setting
    made_for: dict[str, Any]  # the settings and the machine; under others, onward plans again

    def to_json(self) -> dict[str, Any]:
        return {"rounding": dataclasses.asdict(self.choices), "reasons": self.reasons, "made_for": self.made_for}


def make_plan(inputs: Inputs, ranks: int, stored: Mapping[str, Any] | None = None) -> Plan:
    """`stored` is an earlier start's plan for the same job, which is reused if nothing that it rests on has changed."""
    settings, reasons = inputs.settings, {}
    device, reasons["device"] = hardware.choose_device(settings)
    made_for = {key: getattr(settings, key) for key in RoundingSettings.model_fields if key not in _RENDEZVOUS_KEYS}
    made_for["machine"] = describe_environment(torch.device(device), ranks)
    if stored and stored.get("made_for") == made_for:
        return Plan(Choices(**stored["rounding"]), stored["reasons"], made_for)
    precision, reasons["precision"] = hardware.choose_precision(settings, device)
    fast_path, reasons["fast_path"] = paths.choose_fast_path(inputs)
    compile_, reasons["compile"] = paths.choose_compile(inputs, device, precision, fast_path)
    blocks = len(transformer_blocks(inputs.blueprint.skeleton()))
    share = {"auto": 0, "none": 0, "full": 1}.get(settings.activation_checkpointing, settings.activation_checkpointing)
    choices = Choices(
        device=device,
        precision=precision,
        fast_path=fast_path,
        compile=compile_,
        parallel="single" if ranks == 1 else "fsdp" if settings.parallel == "fsdp" else "ddp",
        micro_batch_tokens=1024 if settings.micro_batch_tokens == "auto" else settings.micro_batch_tokens,
        loss_chunk_tokens=1024,
        recomputed_blocks=round(blocks * share),
        allocator="keep" if device == "cpu" else "system",
        deterministic=settings.deterministic,
    )
    return Plan(choices, reasons, made_for)
