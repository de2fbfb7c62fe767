"""Finds the copies that a script keeps of its weights, and makes each edit reach them."""
