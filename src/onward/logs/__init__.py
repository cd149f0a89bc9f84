"""onward's own logs, and the trackers that they are sent to."""
