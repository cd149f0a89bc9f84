"""Replies from a model: the decoder, and the metrics that score what it writes."""
