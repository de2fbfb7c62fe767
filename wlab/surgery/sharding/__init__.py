"""Layers and edits of a model under FSDP2, of whose parameters each rank has one shard."""
