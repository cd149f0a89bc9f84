"""Runs gradient methods side by side."""
