"""Resolves every `auto`, from settings, data and hardware and never from a timing."""
