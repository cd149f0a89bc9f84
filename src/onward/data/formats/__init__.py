"""Shapes of row: which fields hold what, and how they become text to learn."""
