"""A run's folder and its checkpoints, as files. Imports no torch."""
