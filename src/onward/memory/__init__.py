"""Measures and steers the use of memory."""
