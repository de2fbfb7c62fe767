"""Adapters that give other objects the `state_dict` and `load_state_dict` of a part of a run's state."""

from functools import partial
from typing import Any

import torch
from torch import nn

from wlab.engine.data.sample_records import Samples
from wlab.engine.training.task import Task
from wlab.storage import codec
from wlab.surgery.network import Network
from wlab.surgery.rng import RNGState
from wlab.surgery.rollback.transaction import Transaction


class NetworkPart:
    """The model and its optimizer, with their freezes and learning rate factors."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def state_dict(self) -> dict[str, Any]:
        return self.network.state_dict()

    def load_state_dict(self, saved: dict[str, Any], tx: Transaction) -> None:
        live = self.network.core_state()
        filled = {key: codec.fill_opaque(saved[key], live[key]) for key in ("optimizer", "extra")}
        self.network.load_state_dict(saved | filled, tx)


def with_layer_ids(saved: dict[str, Any], ids: dict[int, int]) -> dict[str, Any]:
    """A run's state dict with its layers numbered anew. A layer that is not in `ids` is left out."""

    def renumbered(part: dict[str, Any], *keys: str) -> dict[str, Any]:
        return part | {key: {ids[i]: v for i, v in part[key].items() if i in ids} for key in keys if key in part}

    return saved | {
        "network": renumbered(saved["network"], "rates"),
        "neurons": renumbered(saved["neurons"], "arrays", "references", "keys", "updates", "importance"),
    }


class SamplesPart:
    """The sample records of each split."""

    def __init__(self, samples: dict[str, Samples]) -> None:
        self._samples = samples

    def state_dict(self) -> dict[str, Any]:
        return {origin: samples.state_dict() for origin, samples in self._samples.items()}

    def load_state_dict(self, saved: dict[str, Any], tx: Transaction) -> None:
        for origin, samples in self._samples.items():
            samples.load_state_dict(saved[origin], tx)


class LossPart:
    """The parameters and buffers of the loss, if it is a module."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def state_dict(self) -> dict[str, Any] | None:
        return self._task.loss.state_dict() if isinstance(self._task.loss, nn.Module) else None

    def load_state_dict(self, saved: dict[str, Any] | None, tx: Transaction) -> None:
        if isinstance(loss := self._task.loss, nn.Module) and saved:
            live = {name: tensor.clone() for name, tensor in loss.state_dict().items()}
            tx.on_rollback(partial(loss.load_state_dict, live))
            # With --resume, the model file may have another loss by now.
            fitting = {name: t for name, t in saved.items() if name in live and live[name].shape == t.shape}
            loss.load_state_dict(fitting, strict=False)


class RNGPart:
    """The global RNGs of torch, NumPy and `random`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> tuple[Any, ...]:
        return RNGState.capture(self._device).to_tuple()

    def load_state_dict(self, saved: tuple[Any, ...], tx: Transaction) -> None:
        tx.on_rollback(partial(RNGState.capture(self._device).restore, self._device))
        RNGState.from_tuple(saved).restore(self._device)
