"""Model files that ship with wlab, and the demo's data."""
