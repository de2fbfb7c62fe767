"""Edits that write values and keep shapes: zero, reinitialise, override."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wlab.errors import Refused
from wlab.surgery.isolation import private_random
from wlab.surgery.layers import NORM_DEFAULTS, Ints, Layer, Mask, Part, Role, index_on, spread
from wlab.surgery.network import Network
from wlab.surgery.slots import initial_value, state_along
from wlab.surgery.transaction import Transaction


def read(layer: Layer, role: Role, neurons: Ints, *, gradients: bool = False) -> Tensor:
    """A row for each neuron: its weights, or its biases (none, one, or several in a recurrent layer)."""
    blocks = [torch.empty(len(neurons), 0)]
    for part in (part for part in layer.parts() if part.role == role):
        tensor = part.tensor.grad if gradients else part.tensor
        if tensor is None:
            why = "Take a step first: `wlab step`." if part.tensor.requires_grad else "It has requires_grad=False."
            raise Refused(f"There are no gradients for {layer}. {why}")
        rows = part.rows(tensor.to_dense())
        blocks.append(rows[index_on(rows, neurons)].reshape(len(neurons), rows[0].numel()).cpu())
    return torch.cat(blocks, dim=1)


def zero(network: Network, tx: Transaction, layer: Layer, neurons: Ints) -> None:
    for part in layer.parts():
        if part.role not in ("mean", "variance"):
            _write(network, tx, part, neurons, 0.0)


def zero_links(network: Network, tx: Transaction, layer: Layer, links: Mask) -> None:
    part = layer.parts()[0]
    rows = part.rows(tx.writable(part.tensor))
    mask = spread(links, rows)
    rows.masked_fill_(mask, 0)
    for key, state in state_along(network.optimizer, part.tensor, part.axis):
        if state.shape[:2] == part.tensor.shape[:2]:
            part.rows(tx.writable(state)).masked_fill_(mask, initial_value(network.optimizer, part.tensor, key))


def reinitialise(network: Network, tx: Transaction, layer: Layer, neurons: Ints, seed: int) -> None:
    parts = layer.parts()
    with private_random(seed):
        fresh = layer.fresh_parts()
    for part, new in zip(parts, fresh):
        _write(network, tx, part, neurons, new.rows()[torch.from_numpy(neurons)])
    for part in parts[len(fresh) :]:
        _write(network, tx, part, neurons, NORM_DEFAULTS[part.role])


def outgoing_links(network: Network, layer: Layer, neurons: Ints) -> list[tuple[Layer, Mask]]:
    """The weights that read these neurons and nothing else, sparing a reader that would have no input left."""
    slot = network.graph.neuron_slot(layer)
    found = []
    for reader in network.layers:
        axis = network.graph.read_by(reader)
        if slot is None or axis is None or axis.sources is None or reader.kind == "recurrent":
            continue
        if not reader.weight.requires_grad:  # its zeros could never regrow
            continue
        features = np.flatnonzero(np.isin(axis.sources, slot.labels[neurons]))
        if len(features):
            links = reader.links(network.neuron_ids(reader, None), features)
            live = (reader.parts()[0].rows() != 0).reshape(*links.shape, -1).any(dim=2).cpu().numpy()
            links[live.any(axis=1) & ~(live & ~links).any(axis=1)] = False
            if links.any():
                found.append((reader, links))
    return found


def width(layer: Layer, role: Role) -> int:
    """How many weights, or biases, one neuron has."""
    if not (total := sum(part.rows()[0].numel() for part in layer.parts() if part.role == role)):
        raise Refused(f"There is no {role} in {layer}.")
    return total


def override(tx: Transaction, layer: Layer, role: Role, neurons: Ints, values: Sequence[float]) -> None:
    """Write a row for each neuron. The optimizer's state is left as it is."""
    parts = [part for part in layer.parts() if part.role == role]
    widths = [part.rows()[0].numel() for part in parts]
    table = torch.tensor(values, dtype=torch.float64).reshape(len(neurons), -1)
    bad = ~table.to(parts[0].tensor.dtype).isfinite()
    if bad.any():
        raise Refused(f"Values must be finite as {parts[0].tensor.dtype}, and {table[bad][0].item():g} is not.")
    for part, block in zip(parts, table.split(widths, dim=1)):
        rows = part.rows(tx.writable(part.tensor))
        rows[index_on(rows, neurons)] = block.reshape(-1, *rows.shape[1:]).to(rows.dtype).to(rows.device)


def _write(network: Network, tx: Transaction, part: Part, neurons: Ints, values: Tensor | float) -> None:
    """Set these neurons' rows, and reset their optimizer state."""
    rows = part.rows(tx.writable(part.tensor))
    index = index_on(rows, neurons)
    rows[index] = values.to(rows) if isinstance(values, Tensor) else values
    for key, state in state_along(network.optimizer, part.tensor, part.axis):
        part.rows(tx.writable(state))[index] = initial_value(network.optimizer, part.tensor, key)
