"""The fast path: no padding, attention for each document alone, and a loss that never holds all logits."""
