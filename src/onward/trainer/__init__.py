"""The loop, evaluation and observers."""
