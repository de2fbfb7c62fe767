"""Importing this puts protobuf's wrapper types in the private pool, for the generated code that needs them."""

from google.protobuf import wrappers_pb2

from wlab.protocol.pool import POOL

POOL.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
