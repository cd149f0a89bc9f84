"""Uses a finished model: its replies, its labels, and its scores on held-out rows."""
