"""Several ranks, on torch.distributed and FSDP2."""
