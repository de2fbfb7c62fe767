"""The run folder. All but the tensors of checkpoints can be read without torch."""
