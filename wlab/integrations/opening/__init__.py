"""Finds out when a script starts to train, and what, and opens a run for that."""
