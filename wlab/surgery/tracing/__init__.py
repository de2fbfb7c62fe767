"""Finds out which indices of which tensors are coupled, by recording a forward pass."""
