"""A recomputed block's input waits in host memory for the backward pass."""

from typing import Any

import torch

# torch rounds pinned memory up to a power of two, and reuses it only for that size. Equal pieces waste neither way.
_PIECE_BYTES = 8 * 2**20


class _OnHost:
    """Both copies are queued among the device's other work, so the host never waits and nothing can overtake them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._order, self._device = tensor.shape, tensor.dim_order(), tensor.device
        self._pieces = [
            torch.empty_like(piece, device="cpu", pin_memory=tensor.is_cuda).copy_(piece, non_blocking=tensor.is_cuda)
            for piece in self._pieces_of(tensor.detach())
        ]

    def _pieces_of(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(tensor.permute(self._order).reshape(-1), _PIECE_BYTES // tensor.element_size())

    def fetch(self) -> torch.Tensor:
        """In its old layout, which may decide the kernels and so the bits."""
        tensor = torch.empty_permuted(self._shape, self._order, dtype=self._pieces[0].dtype, device=self._device)
        for place, piece in zip(self._pieces_of(tensor), self._pieces, strict=True):
            place.copy_(piece, non_blocking=tensor.is_cuda)
        return tensor


def offloading(hidden: torch.Tensor) -> Any:
    """Within it, autograd saves `hidden` on the host. Masks and rotary tables stay, as all blocks share them."""
    address = hidden.data_ptr()  # the hooks live as long as what they saved, and must not keep the tensor alive

    def pack(tensor: torch.Tensor) -> torch.Tensor | _OnHost:
        return _OnHost(tensor) if tensor.data_ptr() == address else tensor.detach()

    def unpack(saved: torch.Tensor | _OnHost) -> torch.Tensor:
        return saved.fetch() if isinstance(saved, _OnHost) else saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
