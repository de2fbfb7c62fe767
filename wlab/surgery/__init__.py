"""Edits to a model and its optimizer, in plain torch. This package knows nothing about runs or gRPC."""
