"""The Triton kernels of fla, which take all segments of a level in one call. They come with the extra of that name."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np
import torch
from packaging.version import Version

from onward.engine.examples import starts_of
from onward.models.accelerator import Accelerator
from onward.models.fast.recurrent.levels import Level

CHUNK_TOKENS = 64  # fla's own
_LEAST_VERSION = "0.6.2"
_MODULES = ("fla.ops.gated_delta_rule", "fla.modules.causal_conv1d")


@functools.cache
def version() -> str | None:
    try:
        return metadata.version("fla-core")
    except metadata.PackageNotFoundError:
        return None


def obstacle(accelerator: Accelerator, dtype: torch.dtype) -> str | None:
    """Why torch's kernels stand in for these, if they do."""
    if accelerator.kind != "cuda":
        return "fla's are for CUDA"
    if not accelerator.has_flash_attention(dtype):  # in fp32, Triton's products would round to TF32
        return "fla's need 16 bits and a GPU from Ampere on"
    if (installed := version()) is None or Version(installed) < Version(_LEAST_VERSION):
        return f"fla-core {_LEAST_VERSION} or later is not installed; pip install 'onward[fla]' brings its fused ones"
    return None


def _segments(level: Level) -> dict[str, torch.Tensor]:
    """fla would work out the chunks from the offsets on the device, and wait for them."""
    lengths = np.array(level.lengths)
    chunks = np.argwhere(np.arange(0, lengths.max(), CHUNK_TOKENS) < lengths[:, None])
    return {"cu_seqlens": level.indices(starts_of(level.lengths)), "chunk_indices": level.indices(chunks).view(-1, 2)}


def convolve(
    level: Level,
    initial: torch.Tensor | None,
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    if initial is not None:  # fla's state has the channels first, and one more input, which it never reads
        initial = torch.nn.functional.pad(initial.mT, (1, 0))
    options = {"initial_state": initial, "activation": activation, **level.derived(_segments)}
    outputs: torch.Tensor = causal_conv1d(inputs[None].contiguous(), weight, bias, **options)[0]
    return outputs.squeeze(0)


def delta_rule(
    level: Level, initial: torch.Tensor | None, *rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    outputs, final = chunk_gated_delta_rule(
        *(part[None] for part in rows),
        initial_state=initial,
        output_final_state=level.is_continued,
        use_qk_l2norm_in_kernel=True,
        **level.derived(_segments),
    )
    return outputs.squeeze(0), final


@contextlib.contextmanager
def without_autotuning() -> Iterator[None]:
    """fla picks each kernel's blocks and warps by timing, which decides how it rounds. Within this, a rule picks them.

    That holds for transformers' own calls of fla too.
    """
    tuners = _tuners() if version() else set()
    before = [(tuner, tuner.cache, tuner.early_config_prune) for tuner in tuners]
    for tuner in tuners:
        tuner.cache, tuner.early_config_prune = {}, functools.partial(_one_config, tuner.early_config_prune)
    try:
        yield
    finally:
        for tuner, cache, prune in before:
            tuner.cache, tuner.early_config_prune = cache, prune


def _tuners() -> set[Any]:
    from triton.runtime import Autotuner, KernelInterface

    importlib.import_module(_MODULES[0])
    if Version(version() or "0") >= Version(_LEAST_VERSION):
        importlib.import_module(_MODULES[1])
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("fla.")]
    tuners = set()
    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            tuners.add(kernel)
    return tuners


def _one_config(prune: Any, configs: list[Any], arguments: dict[str, Any], **named: Any) -> list[Any]:
    """Of those that fla allows, the nearest to four warps, two stages and blocks of 32, which suit any GPU."""

    def distance(config: Any) -> tuple[int, ...]:
        blocks = sum(abs(size - 32) for size in config.kwargs.values() if isinstance(size, int))
        return abs(config.num_warps - 4), abs(config.num_stages - 2), blocks

    return [min(prune(configs, arguments, **named) if prune else configs, key=distance)]
