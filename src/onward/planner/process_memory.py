"""What a process holds besides the job's tensors.

These are allowances and not readings: resident memory differs between two launches, with a cold token cache for one,
and a plan that followed it could differ too. benchmarks/memory_grid.py checks them.
"""

import torch

from onward.engine.lengths import Lengths
from onward.memory.allocator import CACHED_KERNELS
from onward.planner import fast_path
from onward.recipe.inputs import Inputs
from onward.recipe.runtime_config import RuntimeConfig

MIB = 2**20

_LIBRARIES = 405 * MIB  # Python, torch and transformers, with the code that a step runs
_CUDA_LIBRARIES = 250 * MIB  # a CUDA build of torch loads them on a CPU too
_PEFT = 30 * MIB
_MIRROR = 96 * MIB  # obstore, and the parts that are on their way
_THREAD = 6 * MIB  # its stack, and its buffers for products
_KERNEL = MIB // 4  # measured: 0.2 MiB for attention, and 0.36 for a linear layer
_TOKEN = 900  # an entry of the tokenizer's vocabulary, with its merge
_EXAMPLE = 24  # its length and its place, where those are held as arrays
_GPU_WORKSPACES = 256 * MIB  # of cuBLAS and the attention kernels


def runtime_bytes(inputs: Inputs, choices: RuntimeConfig) -> int:
    if choices.device != "cpu":
        return _GPU_WORKSPACES
    sources = (inputs.data.source, *inputs.data.evaluation.values())
    return (
        _LIBRARIES
        + _CUDA_LIBRARIES * bool(torch.version.cuda)
        + _PEFT * bool(inputs.settings.lora_rank or inputs.model_spec.adapter)
        + fast_path.COMPILER_BYTES * choices.compile
        + _MIRROR * bool(inputs.settings.remote_dir)
        + _THREAD * torch.get_num_threads()
        + _KERNEL * CACHED_KERNELS
        + _TOKEN * (0 if inputs.tokenizer is None else len(inputs.tokenizer))
        + _TOKEN * sum(len(model.inputs.tokenizer or ()) for model in inputs.other_models)
        + _EXAMPLE * sum(len(source) for source in sources if not isinstance(source.lengths, Lengths))
    )
