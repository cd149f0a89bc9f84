"""Shared prefixes: the trie of a step, its micro-batches, and a prefix that several of them have."""
