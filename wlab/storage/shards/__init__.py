"""The part of a checkpoint that the ranks of a sharded model write, in a folder beside its file."""
