"""`Run`, and the state that decides the next step."""
