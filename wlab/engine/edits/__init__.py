"""What each edit does to a run's state."""
