"""Ways to turn micro-batches into gradients."""
