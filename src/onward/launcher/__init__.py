"""Starts a job's ranks on one or several machines, and waits for them."""
