"""Traces memory through real steps of a job."""
