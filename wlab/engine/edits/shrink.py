"""One round of a shrink in resolved form. `control/shrinking/` chooses the rounds."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wlab.engine.edits import shapes
from wlab.engine.edits.reply import LayerChange, Reply, TensorChange
from wlab.engine.training.optimizers import keep_ftrl_weights
from wlab.engine.training.shrink_goal import ShrinkGoal
from wlab.engine.training.state import State
from wlab.operations import OPERATIONS, Operation
from wlab.surgery.layers import Part, plain_name
from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.configs import config_sizes
from wlab.surgery.reshaping.saving_notes import NEEDS_LOAD_INTO, config_notes
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.shrinking import refit
from wlab.surgery.shrinking.refit import Refit
from wlab.text import code_of

Neurons = list[tuple[int, list[int]]]  # layers, each with the neurons that go


@dataclass
class Removal:
    neurons: Neurons
    refits: list[Refit]  # of the layers that read them

    def to_dict(self) -> dict[str, Any]:
        return {"neurons": self.neurons, "refits": [each.to_dict() for each in self.refits]}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Removal":
        return cls(stored["neurons"], [Refit.from_dict(each) for each in stored["refits"]])


@dataclass
class ShrinkChange:
    goal: ShrinkGoal | None  # what is left to do afterwards
    removals: list[Removal] = field(default_factory=list)  # in order. Each counts the neurons that the last has left
    statistics: dict[str, Tensor] = field(default_factory=dict)  # BatchNorm's, by the buffer's name. NaN stays
    is_first: bool = False  # an undo goes back to before the first round, and passes over the others
    report: Reply = field(default_factory=Reply)  # the reply's words and measurements, which are not stored

    @property
    def row(self) -> Operation:
        return OPERATIONS["shrink" if self.removals else "end_shrink"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "goal": self.goal and self.goal.to_dict(),
            "removals": [removal.to_dict() for removal in self.removals],
            "statistics": {
                name: base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()
                for name, values in self.statistics.items()
            },
            "undoable": self.is_first,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ShrinkChange":
        statistics = {
            name: torch.from_numpy(np.frombuffer(base64.b64decode(text), "<f4").astype(np.float32))
            for name, text in stored["statistics"].items()
        }
        removals = [Removal.from_dict(removal) for removal in stored["removals"]]
        return cls(ShrinkGoal.from_dict(stored["goal"]), removals, statistics, stored["undoable"])


class Sizes:
    """A model's sizes at one moment, to say later what has gone since."""

    def __init__(self, state: State) -> None:
        self._state, network = state, state.network
        self._layers = [(layer, state.neurons.keys(layer), layer.inputs) for layer in network.layers]
        self._tensors = {slot.name: (slot.tensor, list(slot.tensor.shape)) for slot in network.graph.slots}
        self._config = config_sizes(network)
        self._values = {"parameters_before": network.count_parameters(), "flops_before": network.count_flops()}

    def describe(self, reply: Reply) -> Reply:
        """Fill in the layers, the tensors, the totals and what has changed in a Transformers config."""
        network, reply.layers = self._state.network, []
        for layer, keys, inputs in self._layers:
            gone = np.flatnonzero(~np.isin(keys, self._state.neurons.keys(layer))).tolist()
            if gone or inputs != layer.inputs:
                reply.layers.append(
                    LayerChange(layer.id, layer.name, gone, len(keys), layer.neurons, inputs, layer.inputs)
                )
        changes = (TensorChange(name, old, list(tensor.shape)) for name, (tensor, old) in self._tensors.items())
        reply.tensors = [change for change in changes if change.shape_before != change.shape_after]
        now = {"parameters": network.count_parameters(), "flops": network.count_flops()}
        reply.values = self._values | now | reply.values
        config = {k: (self._config.get(k), v) for k, v in config_sizes(network).items() if self._config.get(k) != v}
        reply.notes = [note for note in reply.notes if code_of(note) != "config_updated"]
        reply.notes += config_notes(network, config)
        return reply


def plans_for(network: Network, neurons: Neurons) -> list[plan.Plan]:
    """They remove exactly these neurons and their units."""
    targets = [(network.layers[layer], np.array(ids, dtype=np.int64)) for layer, ids in neurons]
    return [each for each in plan.removal(network, targets) if not each.square]


def remove(state: State, tx: Transaction, removal: Removal) -> Reply:
    """The caller follows the copies of the weights."""
    network = state.network
    refit.apply(network, tx, removal.refits)
    layers = [network.layers[layer] for layer, _ in removal.neurons]
    return shapes.reshape_layers(state, tx, "prune", plans_for(network, removal.neurons), layers)


def write_statistics(network: Network, tx: Transaction, statistics: dict[str, Tensor]) -> None:
    for name, buffer in network.model.named_buffers():
        if (values := statistics.get(plain_name(name))) is not None:
            new = torch.nonzero(~values.isnan()).flatten().to(buffer.device)
            tx.writable(buffer)[new] = values.to(buffer)[new]
            network.followers.write(tx, Part(buffer, "mean"), new)
    network.set_rates(tx, {})


def apply(state: State, tx: Transaction, change: ShrinkChange) -> Reply:
    report, sizes, notes = change.report, Sizes(state), []
    if change.removals:
        with state.network.with_copies() as followers:
            for removal in change.removals:
                notes = [note for note in remove(state, tx, removal).notes if code_of(note) == NEEDS_LOAD_INTO]
            write_statistics(state.network, tx, change.statistics)
        notes += followers.notes() + keep_ftrl_weights(state.optimizer, tx)
    tx.set_attribute(state, "shrink", change.goal)
    reply = Reply(report.message, notes=report.notes + notes, values=report.values)
    reply.dry_run_message = report.dry_run_message
    return sizes.describe(reply)
