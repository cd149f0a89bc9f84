"""Readers for the logs of onward and of other trainers."""
