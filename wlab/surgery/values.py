"""Edits that change values and keep shapes: zero, reinitialise and override."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from wlab.errors import Refused
from wlab.surgery.ema import RESTART
from wlab.surgery.layers import NORM_DEFAULTS, Ints, Layer, Mask, Part, Role, index_on
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import trainers_of
from wlab.surgery.optimizers.state import initial_value, state_along
from wlab.surgery.rng import fork_rng
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding.shards import local


def read(layer: Layer, role: Role, neurons: Ints, *, gradients: bool = False) -> Tensor:
    """A row for each neuron: its weights, or its biases (none, one, or several in a recurrent layer)."""
    blocks = [torch.empty(len(neurons), 0)]
    for part in layer.parts():
        if part.role != role:
            continue
        if gradients and part.tensor.grad is None:
            why = "Take a step first: `wlab step`." if part.tensor.requires_grad else "It has requires_grad=False."
            raise Refused(f"There are no gradients for {layer}. {why}", code="tensor_unavailable")
        blocks.append(part.read(neurons, gradients=gradients).reshape(len(neurons), part.width))
    return torch.cat(blocks, dim=1)


def zero(network: Network, tx: Transaction, layer: Layer, neurons: Ints) -> None:
    for part in layer.parts():
        if part.role not in ("mean", "variance"):
            _write(network, tx, part, neurons, 0.0)


def zero_links(network: Network, tx: Transaction, layer: Layer, links: Mask) -> None:
    for part in layer.parts():
        if part.linked:
            _zero_where(network, tx, part, links)


def _zero_where(network: Network, tx: Transaction, part: Part, links: Mask) -> None:
    neurons = np.flatnonzero(links.any(axis=1))
    index, mask = index_on(part.tensor, neurons), part.spread(links[neurons])
    for tensor, initial in _with_state(network, tx, part):
        if tensor.shape[:2] == local(part.tensor).shape[:2]:
            part.put(index, part.take(index, tensor).masked_fill_(mask, initial), tensor)
    network.ema.settle(part.tensor)
    network.followers.write(tx, part, index, mask)


def reinitialise(network: Network, tx: Transaction, layer: Layer, neurons: Ints, seed: int) -> None:
    parts = layer.parts()
    with fork_rng(seed):
        fresh = layer.fresh_parts()
    for part, new in zip(parts, fresh):
        _write(network, tx, part, neurons, new.take(torch.from_numpy(neurons)))
    for part in parts[len(fresh) :]:
        _write(network, tx, part, neurons, NORM_DEFAULTS[part.role])
    if layer.kind == "recurrent":  # the layer's other neurons read these too
        old = ~np.isin(np.arange(layer.neurons), neurons)
        for part in parts:
            if part.role == "weight" and not part.linked:
                _zero_where(network, tx, part, np.outer(old, np.tile(~old, part.tensor.shape[1] // len(old))))


def outgoing_links(network: Network, layer: Layer, neurons: Ints) -> list[tuple[Layer, Mask]]:
    """For each layer that reads these neurons, the links that carry them and nothing else.

    A reading neuron is left out if those links are its only non-zero weights.
    """
    slot = network.graph.neuron_slot(layer)
    found = []
    for reader in network.by_id.values():
        axis = network.graph.read_by(reader)
        if slot is None or axis is None or axis.sources is None:
            continue
        if not reader.weight.requires_grad:  # once zeroed, its weights would stay zero
            continue
        if reader.weight is layer.weight:  # tied, so these are the weights that were just reinitialised
            continue
        features = np.flatnonzero(np.isin(axis.sources, slot.labels[neurons]))
        if layer.kind == "heads" and reader.id == ~layer.id:
            features = neurons
        if len(features):
            links = reader.links(network.neuron_ids(reader, None), features)
            weights = reader.parts()[0]
            rows = weights.rows().transpose(1, 2) if weights.gates > 1 else weights.rows()
            live = (rows != 0).reshape(*links.shape, -1).any(dim=2).cpu().numpy()
            links[live.any(axis=1) & ~(live & ~links).any(axis=1)] = False
            if links.any():
                found.append((reader, links))
    return found


def width(layer: Layer, role: Role) -> int:
    """How many weights, or biases, one neuron has."""
    if not (total := sum(part.width for part in layer.parts() if part.role == role)):
        raise Refused(f"There is no {role} in {layer}.", code="no_such_parameter")
    return total


def override(
    network: Network, tx: Transaction, layer: Layer, role: Role, neurons: Ints, values: Sequence[float]
) -> None:
    """Write a row for each neuron. The optimizer's state is left as it is."""
    parts = [part for part in layer.parts() if part.role == role]
    widths = [part.width for part in parts]
    table = torch.tensor(values, dtype=torch.float64).reshape(len(neurons), -1)
    bad = ~table.to(parts[0].tensor.dtype).isfinite()
    if bad.any():
        raise Refused(
            f"Values must be finite as {parts[0].tensor.dtype}, and {table[bad][0].item():g} is not.",
            code="invalid_value",
        )
    for part, block in zip(parts, table.split(widths, dim=1)):
        rows = block.reshape(-1, *part.row_shape).to(part.tensor.dtype).to(part.tensor.device)
        part.put(index_on(rows, neurons), rows, tx.writable(local(part.tensor)))
        if (average := network.ema.of.get(part.tensor)) is not None:
            part.put(index_on(rows, neurons), rows, tx.writable(average))
        network.followers.write(tx, part, index_on(rows, neurons))


def _write(network: Network, tx: Transaction, part: Part, neurons: Ints, values: Tensor | float) -> None:
    """Set these neurons' rows, and reset their optimizer state."""
    index = index_on(part.tensor, neurons)
    for tensor, initial in _with_state(network, tx, part):
        part.put(index, initial, tensor)
    part.put(index, values.to(local(part.tensor)) if isinstance(values, Tensor) else values)
    network.ema.settle(part.tensor)
    network.followers.write(tx, part, index)


def _with_state(network: Network, tx: Transaction, part: Part) -> Iterator[tuple[Tensor, float]]:
    """Yield the part's tensor and its optimizer state, EMA and ages for writing, each with its reset value."""
    yield tx.writable(local(part.tensor)), 0.0
    for optimizer in trainers_of(network.optimizer, part.tensor):
        for key, state in state_along(optimizer, part.tensor, part.axis):
            yield tx.writable(local(state)), initial_value(optimizer, part.tensor, key)
    if (average := network.ema.of.get(part.tensor)) is not None:
        yield tx.writable(average), RESTART
    if (ages := network.bias_correction.ages(part.tensor)) is not None:
        yield ages, 0
        network.bias_correction.set_ages(tx, part.tensor, ages)
