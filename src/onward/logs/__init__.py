"""Training logs: onward's writers, and readers for other trainers' formats."""
