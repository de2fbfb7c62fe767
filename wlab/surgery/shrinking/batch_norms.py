"""Measures BatchNorm's running statistics anew, since a removal changes what the later norms get."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wlab.surgery.layers import plain_name
from wlab.surgery.network import Network

Statistics = dict[str, Tensor]  # by the buffer's name, in float32 on the CPU
_BUFFERS = ("running_mean", "running_var")


def tracking(network: Network) -> dict[str, _BatchNorm]:
    """The norms whose statistics follow the training data. One that is in eval mode or frozen stays as it is."""
    frozen = {name for name, (is_frozen, _) in network.whole_rates.items() if is_frozen}
    return {
        name: module
        for path, module in network.model.named_modules()
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
        if (name := plain_name(path)) not in frozen and not network.is_in_a_copy(module)
    }


def of_batch(network: Network, forward: Callable[[], object]) -> Statistics:
    """The caller preserves the model's state. Dropout is off, as it is when the statistics are used."""
    norms = tracking(network)
    for module in network.model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.eval()
    for norm in norms.values():
        norm.momentum = None
        norm.reset_running_stats()
    forward()
    called = {name: norm for name, norm in norms.items() if norm.num_batches_tracked}
    return {key: buffer.to("cpu", torch.float32, copy=True) for key, buffer in _buffers(called).items()}


def averaged(network: Network, batches: list[Statistics]) -> Statistics:
    """NaN where the old value is to stay: for frozen neurons, and for a statistic that is not finite."""
    frozen = {layer.norm: network.rates[layer.id].frozen for layer in network.layers if layer.norm is not None}
    statistics = {}
    for name, norm in tracking(network).items():
        for key in _buffers({name: norm}):
            if found := [batch[key] for batch in batches if key in batch]:
                mean = torch.stack(found).nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(0)
                stays = torch.from_numpy(frozen.get(norm, np.zeros(1, dtype=bool)))
                statistics[key] = torch.where(stays, torch.nan, mean)
    return statistics


def resemble_running(network: Network, statistics: Statistics) -> bool:
    """Whether they could be of a batch of the data that the model has been trained on."""
    running = _buffers(tracking(network))
    ratios = [values / running[key].cpu() for key, values in statistics.items() if key.endswith("running_var")]
    return bool(ratios) and bool(ratios[0].log().abs().nanmedian() < 3)


def _buffers(norms: dict[str, _BatchNorm]) -> dict[str, Tensor]:
    return {f"{name}.{key}".lstrip("."): getattr(norm, key) for name, norm in norms.items() for key in _BUFFERS}
