"""What to tell someone whose job does not fit."""

from onward.console import format_bytes
from onward.planner.peak_memory import MemoryEstimator
from onward.recipe.runtime_config import RuntimeConfig
from onward.settings.compatibility import conflict_in


def what_would_help(estimator: MemoryEstimator, leanest: RuntimeConfig) -> str:
    settings, held = estimator.inputs.settings, estimator.model_states.whole()
    chosen = {**dict(settings), "device": leanest.device, "precision": leanest.precision}
    ways = ["a larger memory_budget" if settings.memory_budget else "a machine with more memory"]
    pinned = {
        "micro_batch_tokens": settings.micro_batch_tokens != "auto",
        "activation_checkpointing": settings.activation_checkpointing not in ("auto", "full"),
        "compile": settings.compile is True,
        "fast_path": settings.fast_path is False,
        "parallel": settings.parallel == "ddp" and estimator.ranks > 1,
    }
    ways += [f"{key}: auto" for key, is_pinned in pinned.items() if is_pinned]
    if not (settings.lora_rank or settings.from_scratch):
        saved = held["masters"] + held["optimizer"] + held["gradients"] * (not estimator.is_forward_only)
        ways.append(f"LoRA (lora_rank: 16), which needs little of the {format_bytes(saved)} that full fine-tuning adds")
    if not settings.load_in_4bit and not conflict_in(chosen | {"load_in_4bit": True, "parallel": "ddp"}):
        ways.append("4 bits for the frozen weights (load_in_4bit, with LoRA)")
    if not conflict_in(chosen | {"parallel": "fsdp"}):
        ways.append("more ranks (nproc_per_node, nnodes), over which fsdp shards the weights and the optimizer")
    ways.append(f"a shorter max_length: the longest example has {estimator.inputs.longest_example:,} tokens")
    return "What would help:\n" + "\n".join(f"  - {way}" for way in ways)
