"""One reader for each kind of log. It returns None for a file of another kind, and [] for one that holds no log."""
