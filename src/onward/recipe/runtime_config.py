"""The settings that `auto` may stand for, resolved."""

from dataclasses import dataclass
from typing import Literal

import torch

from onward.memory.allocator import Allocator
from onward.models.mixed_precision import DTYPES
from onward.models.sharing.split import ByPrefixes


@dataclass(frozen=True)
class RuntimeConfig:
    """None of these changes the batch or the gradient, only their rounding and the dropout masks."""

    device: Literal["cpu", "cuda", "mps"]
    precision: Literal["fp32", "bf16", "fp16", "pure_bf16"]
    fast_path: bool
    compile: bool
    parallel: Literal["single", "ddp", "fsdp"]
    micro_batch_tokens: int
    loss_chunk_tokens: int
    recomputed_blocks: int
    allocator: Allocator
    deterministic: bool
    offload_activations: bool = False
    tiled_mlp: bool = False
    compile_update: bool = False  # a blockwise optimizer's, even where the model is not compiled
    share_prefixes: bool = False
    carried_prefix_tokens: int = 0  # the most of a prefix that several micro-batches compute only once

    @property
    def by_prefixes(self) -> ByPrefixes | None:
        return ByPrefixes(self.micro_batch_tokens, self.carried_prefix_tokens) if self.share_prefixes else None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def master_dtype(self) -> torch.dtype:
        """That in which the trained weights are updated and stored, and their gradients summed."""
        return torch.bfloat16 if self.precision == "pure_bf16" else torch.float32

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.device == "cuda" else torch.device(self.device)
