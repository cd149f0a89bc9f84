"""The one schema behind the YAML keys, the flags, the help and the reference page."""
