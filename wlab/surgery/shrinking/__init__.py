"""Choosing which neurons to remove, across a whole model, to reach a size."""
