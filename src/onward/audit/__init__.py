"""Proves that a job resumes bit for bit, or shows where it does not."""
