"""`onward train`: from settings to a finished model. Start at job.py."""
