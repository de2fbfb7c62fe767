"""Starting or resuming a run, and serving it."""
