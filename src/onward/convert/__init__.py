"""Other trainers' configs, written as onward's. Nothing here needs torch or a network."""
