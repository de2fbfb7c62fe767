"""A run's state, and what happens within one training step."""
