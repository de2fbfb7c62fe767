"""Removing, adding and sorting neurons: planning the change, making it, and verifying it."""
