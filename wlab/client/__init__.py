"""The Python client, which the CLI and the dashboard use too. It imports no torch."""

import wlab.protocol  # noqa: F401  (sets gRPC's environment, which must come before grpc is imported)
