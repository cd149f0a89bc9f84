"""Findings and plots for any trainer's logs. Imports no torch."""
