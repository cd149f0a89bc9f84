"""Stopping, carrying on, and the audit."""
