"""onward: a trainer that stops anywhere and carries on bit for bit. These names are the whole public API."""

__version__ = "0.1.0"
