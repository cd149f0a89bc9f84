"""Several ranks, on torch.distributed."""
