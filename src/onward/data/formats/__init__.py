"""Dataset formats: which fields hold what, and how they become text to learn."""
