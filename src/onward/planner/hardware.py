"""The device and the precision."""

import os
from typing import Any, Literal

import torch

from onward import compat, console
from onward.engine.environment import describe_environment
from onward.errors import InputError
from onward.memory import limits
from onward.planner.unusable_gpu import unusable_gpu
from onward.settings.compatibility import conflict_in
from onward.settings.schema import Settings
from onward.settings.units import parse_size

Device = Literal["cpu", "cuda", "mps"]
Precision = Literal["fp32", "bf16", "fp16", "pure_bf16"]

# The model types whose pretrained activations exceed 65,504, which no loss scale can mend.
_OVERFLOW_IN_FP16 = ("gemma3", "gemma3n", "gemma4", "glm4", "plamo2")
_GPU_REMEDY = "Install a build of torch for the CUDA version that nvidia-smi shows, or set device: cpu."


def is_present(device: Device) -> bool:
    return bool(torch.get_device_module(device).is_available())


def choose_device(settings: Settings) -> tuple[Device, str]:
    if settings.device != "auto":
        return settings.device, "as set"
    if is_present("cuda"):
        return "cuda", "a GPU was found"
    if is_present("mps"):
        return "mps", "an Apple GPU was found"
    return "cpu", unusable_gpu() or "no GPU was found"


def require_present(device: Device) -> None:
    if is_present(device):
        return
    if device == "cuda" and (obstacle := unusable_gpu()):
        raise InputError(f"device: cuda is not available, since {obstacle}.", _GPU_REMEDY)
    raise InputError(f"device: {device} is not available to torch {torch.__version__}.", "Use device: auto.")


def warn_of_unused_gpu(settings: Settings, device: Device) -> None:
    if settings.device == "auto" and device == "cpu" and (obstacle := unusable_gpu()):
        console.warn(f"This job runs on the CPU, since {obstacle}. {_GPU_REMEDY}")


def usable_threads(sharers: int = 1) -> int:
    """torch counts the host's cores, and a container throttles the threads past its quota, which `sharers` divide."""
    quota = limits.cpu_quota()
    if quota is None or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return torch.get_num_threads()
    return min(torch.get_num_threads(), max(1, quota // sharers))


def cpu_has_bf16() -> bool:
    return bool(compat.cpu_has_avx512_bf16() or compat.cpu_has_amx())


def has_bf16(device: Device) -> bool:
    """A GPU that is only planned for is taken to have it."""
    if device == "cuda":
        return not is_present("cuda") or torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and cpu_has_bf16()


def choose_precision(settings: Settings, device: Device, model_type: str = "") -> tuple[Precision, str]:
    overflows = model_type.removesuffix("_text") in _OVERFLOW_IN_FP16 and not settings.from_scratch
    if settings.precision == "fp16" and overflows:
        return "fp16", f"as set, though the activations of {model_type} are known to overflow in fp16"
    if settings.precision != "auto":
        is_bf16 = settings.precision in ("bf16", "pure_bf16")
        if is_bf16 and device == "cuda" and not has_bf16(device):
            return settings.precision, "as set, though this GPU has no bf16 and is far faster in fp16"
        is_slow = device == "cpu" and settings.precision != "fp32" and not (is_bf16 and cpu_has_bf16())
        return settings.precision, "as set, though fp32 is usually faster on this processor" if is_slow else "as set"
    if conflict := conflict_in({**dict(settings), "precision": "bf16"}):
        return "fp32", conflict.reason
    if device == "cpu":
        return (
            ("bf16", "the processor has bf16 instructions")
            if cpu_has_bf16()
            else ("fp32", "the processor has no bf16 instructions")
        )
    if device == "mps":
        if settings.lora_rank:
            return "bf16", "it halves the frozen weights"
        return "fp32", "on MPS, mixed precision would only add copies of the weights"
    if has_bf16(device):
        return "bf16", "the GPU has bf16"
    if conflict := conflict_in({**dict(settings), "precision": "fp16"}):
        return "fp32", f"the GPU has no bf16, and {conflict.reason}"
    if overflows:
        return "fp32", f"the GPU has no bf16, and the activations of {model_type} overflow in fp16"
    return "fp16", "the GPU has no bf16"


def local_ranks(settings: Settings, ranks: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or max(1, ranks // settings.nnodes))


def choose_budget(settings: Settings, device: Device, ranks_here: int) -> tuple[int, str]:
    """For each of the `ranks_here` processes on this machine."""
    if settings.memory_budget:
        return parse_size(settings.memory_budget), "as set"
    if not is_present(device):
        raise InputError(
            f"There is no {device} device here to take a default memory_budget from.",
            "Give that of one device, such as --memory-budget 80GiB.",
        )
    if device == "cuda":
        total, whose = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory, "the GPU's"
    elif device == "mps":
        total, whose = torch.mps.recommended_max_memory(), "what Metal recommends,"
    else:
        total = limits.host_total() // ranks_here
        whose = "the machine's" if ranks_here == 1 else "a rank's share of the machine's,"
    return limits.less_margin(total), f"{whose} less a margin"


def describe_machine(device: Device, ranks: int) -> dict[str, Any]:
    return (
        describe_environment(torch.device(device), ranks) if is_present(device) else {"device": device, "ranks": ranks}
    )
