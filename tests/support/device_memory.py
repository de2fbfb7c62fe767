"""Counts the memory of the stand-in device, and makes it run out.

It counts the storages of tensors, as `torch.cuda.memory_allocated` does. It knows nothing of a kernel's workspace, or
of fragmentation.
"""

import weakref

import stand_in_device
import torch


class DeviceMemory:
    """Make one before the first tensor is on the device."""

    def __init__(self):
        self.live = self.peak = 0  # bytes
        self.allocations = 0
        self.cap = None  # an allocation that would take `live` above this fails
        self.failing = None  # the allocation with this number fails
        self._sizes = {}  # by the id of the host's storage
        point = stand_in_device._point

        def counting(tensor, host):
            self._allocate(host.untyped_storage())
            return point(tensor, host)

        stand_in_device._point = counting

    def _allocate(self, storage):
        added = storage.nbytes() - self._sizes.get(id(storage), 0)
        if added <= 0:
            return
        self.allocations += 1
        if self.allocations == self.failing or (self.cap is not None and self.live + added > self.cap):
            raise torch.OutOfMemoryError(f"The stand-in device is out of memory. Tried to allocate {added} bytes.")
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._free, id(storage))
        self._sizes[id(storage)] = storage.nbytes()
        self.live += added
        self.peak = max(self.peak, self.live)

    def _free(self, key):
        self.live -= self._sizes.pop(key)

    def added_by(self, work):
        """The most bytes that were in use during the call, beyond those before it or after it, whichever are more."""
        before = self.peak = self.live
        work()
        return self.peak - max(before, self.live)
