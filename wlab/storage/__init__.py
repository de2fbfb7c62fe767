"""The run folder. Everything but the tensors of checkpoints can be read without torch."""
