"""Turns resolved settings into objects, in the one order that works."""
