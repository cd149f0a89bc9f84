"""What is wrong with a run, or worth knowing about it."""
