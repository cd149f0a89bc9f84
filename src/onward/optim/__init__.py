"""Optimizers for 8-bit moments and for bf16 weights without masters."""
