"""Datasets, batches, and the record of each sample."""
