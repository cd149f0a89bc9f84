"""A run's folder and its checkpoints: what they hold, and how they are written and read."""
