"""A run: the step boundary, and all that it keeps. Knows nothing of gRPC.

One thread owns the model. Other threads use only `Run.submit`, `Run.status` and the reading side of `History` and
`Store`.
"""
