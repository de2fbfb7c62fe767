"""Turns the passes and updates of a user's own loop into the steps of a run."""
