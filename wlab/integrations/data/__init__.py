"""The data of a user's own loop: which samples a step trained on, toward which labels, and with what result."""
