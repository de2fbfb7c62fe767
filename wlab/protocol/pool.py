"""The descriptor pool of the generated code, kept apart from protobuf's default one."""

from google.protobuf.descriptor_pool import DescriptorPool

POOL = DescriptorPool()
