"""`Run`, the loop behind it, and the order of examples."""
