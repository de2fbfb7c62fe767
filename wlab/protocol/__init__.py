"""The generated gRPC messages, and the settings that both ends share."""

import os

# Both are read when grpc is first imported. With fork support on, forked DataLoader workers crash or hang; and
# gRPC's own log would repeat, less clearly, the errors that wlab reports.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
MAX_REQUEST_BYTES = 256 * 2**20
TOKEN_HEADER = "authorization"
CODE_HEADER = "wlab-code"  # trailing metadata with a refusal's code, which ExperimentService has no field for
