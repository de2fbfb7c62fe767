"""The gRPC side of a run: check a request, translate it, and hand it to the engine."""

import wlab.protocol  # noqa: F401  (sets gRPC's environment, which must come before grpc is imported)
