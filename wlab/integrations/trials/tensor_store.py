"""Keeps copies of a trial's inputs in host memory."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from wlab.surgery.stored_tensors import as_bytes, is_dense

_COMPARED = 16  # a tensor is kept only once if it equals one of so many before it


class Kept(NamedTuple):
    values: Tensor  # never handed out, since a script may write into what it gets
    device: torch.device

    def copy(self) -> Tensor:
        return self.values.to(self.device, copy=True)

    def fits(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and (tensor.shape, tensor.dtype) == (self.values.shape, self.values.dtype)

    def equals(self, tensor: Tensor) -> bool:
        if not is_dense(tensor) and tensor.layout == self.values.layout:
            return torch.equal(_dense(tensor), _dense(self.values))
        return self.fits(tensor) and torch.equal(as_bytes(tensor), as_bytes(self.values))  # NaN equals NaN


class TensorStore:
    def __init__(self) -> None:
        self.bytes = 0
        self._latest: deque[Kept] = deque(maxlen=_COMPARED)
        self._by_id: dict[int, Kept] = {}  # for a constant that every step uses. An id may have passed to another

    def keep(self, tensor: Tensor) -> Kept:
        known = [self._by_id[id(tensor)]] if id(tensor) in self._by_id else []
        kept = next((kept for kept in (*known, *reversed(self._latest)) if kept.equals(tensor)), None)
        if kept is None:
            kept = Kept(tensor.detach().to("cpu", copy=True), tensor.device)
            self._latest.append(kept)
            self.bytes += tensor.numel() * tensor.element_size()
        self._by_id[id(tensor)] = kept
        return kept._replace(device=tensor.device)


def _dense(tensor: Tensor) -> Tensor:
    on_host = tensor.detach().cpu()
    return torch.nested.to_padded_tensor(on_host, 0) if tensor.is_nested else on_host.to_dense()
