"""Edits to a model and its optimizer, in plain torch. Knows nothing of runs or gRPC."""
