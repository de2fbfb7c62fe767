"""Taking back an edit that has failed halfway."""
