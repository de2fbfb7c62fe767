"""Sorts a model's neurons into groups that can be narrowed independently of each other.

A *member* of a group is the smallest set of neurons that can be removed: a channel with its counterparts in every layer
of a residual stream, say, or an attention head. The members of one group lie in the same tensors, so they save alike.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from wlab.surgery.freezing import Floats
from wlab.surgery.layers import Ints, Layer, Mask
from wlab.surgery.network import Network
from wlab.surgery.reshaping.config_fields import transformers_models
from wlab.surgery.reshaping.configs import fits_config
from wlab.surgery.tracing.graph import Coupling

_BLOCK_NUMBER = re.compile(r"^(.*\.)?[0-9]+\.")


@dataclass(eq=False)
class Group:
    name: str  # its layers' ids, which stay the same while the model shrinks
    members: Ints  # each one's class of labels
    neurons: dict[Layer, Ints]  # for each layer: (members, neurons of a member)
    removable: Mask  # for each member

    @property
    def member_width(self) -> int:
        """Every layer of the group loses a multiple of this many neurons with each member."""
        return math.gcd(*(ids.shape[1] for ids in self.neurons.values()))

    @property
    def width(self) -> int:
        return len(self.members) * self.member_width


class Grouping:
    """`square` names the groups whose neurons must go together with as many features of their attention's input."""

    def __init__(self, network: Network, kept: Collection[Layer], square: Collection[str] = ()) -> None:
        self._network, self._graph = network, network.graph
        self._slots = {layer: slot for layer in network.layers if (slot := self._graph.neuron_slot(layer))}
        self._protected = [self._protected_labels(layer, layer in kept) for layer in network.by_id.values()]
        self._regroup(np.zeros(len(self._graph.unit), dtype=bool))
        if joined := [group.members for group in self.groups if group.name in square]:
            squares = self._graph.classes[Coupling.SQUARE]
            self._regroup(np.isin(squares, squares[np.concatenate(joined)]))

    def _protected_labels(self, layer: Layer, is_kept: bool) -> Ints:
        if (slot := self._graph.neuron_slot(layer)) is None:
            return np.zeros(0, np.int64)
        if is_kept or not layer.weight.requires_grad or not self._graph.ran(layer):
            return slot.labels
        rates = self._network.rates[layer.id]
        frozen = rates.frozen | rates.frozen_weights | rates.frozen_bias
        return slot.labels[frozen if rates.frozen_links is None else frozen | rates.frozen_links.any(axis=1)]

    def _regroup(self, square: Mask) -> None:
        graph, labels = self._graph, np.arange(len(self._graph.unit))
        self.classes: Ints = np.where(square, graph.classes[Coupling.SQUARE], graph.classes[Coupling.IN_STEP])
        fixed = np.where(square, graph.pinned(labels, Coupling.SQUARE), graph.pinned(labels, Coupling.IN_STEP))
        fixed[self.classes[np.concatenate([labels[:0], *self._protected])]] = True
        digests = graph.digests(self.classes)
        neurons: dict[int, dict[Layer, Ints]] = defaultdict(dict)  # by digest
        members: dict[int, Ints] = {}
        for layer, slot in self._slots.items():
            classes = self.classes[slot.labels]
            for digest in dict.fromkeys(digests[classes].tolist()):
                ids = np.flatnonzero(digests[classes] == digest)
                members[digest] = np.unique(classes[ids])
                neurons[digest][layer] = ids[np.argsort(classes[ids], kind="stable")].reshape(len(members[digest]), -1)
        self.groups: list[Group] = []
        seen: dict[str, int] = defaultdict(int)
        for digest, own in members.items():
            is_square = bool(square[own[0]])
            layers = ",".join(str(layer.id) for layer in neurons[digest])
            name = f"{layers}{' square' * is_square}/{seen[layers]}"
            seen[layers] += 1
            self.groups.append(Group(name, own, neurons[digest], ~fixed[own]))

    def can_be_square(self, group: Group) -> bool:
        """Whether keeping attention as wide as its input would remove anything more."""
        squares = self._graph.classes[Coupling.SQUARE]
        return bool((squares == squares[group.members[0]]).sum() > (self.classes == group.members[0]).sum())

    def importance(self, by_label: Floats) -> Floats:
        """By class: the sum over its units, or NaN if none of them has been measured."""
        units = np.flatnonzero((self._graph.unit == np.arange(len(by_label))) & ~np.isnan(by_label))
        sums = np.full(len(by_label), np.nan)
        classes = self.classes[units]
        sums[classes] = np.bincount(classes, by_label[units], len(by_label))[classes]
        return sums


def alike_in_blocks(network: Network, groups: list[Group]) -> list[list[Group]]:
    """Join the groups that play the same part in each of a model's numbered blocks.

    A Transformers config has one field for the residual stream and for a pooler that is as wide, so those are joined
    too. If no config describes the model, blocks whose widths differ are joined, so that they become alike again.
    """
    has_config, is_described = bool(transformers_models(network.model)), fits_config(network)
    sets: dict[object, list[Group]] = defaultdict(list)
    for group in groups:
        parts = tuple((_BLOCK_NUMBER.sub("", x.name), x.inputs, ids.shape[1]) for x, ids in group.neurons.items())
        is_in_blocks = all(_BLOCK_NUMBER.match(layer.name) for layer in group.neurons)
        if not is_described:
            sets[parts].append(group)
        elif has_config and not is_in_blocks and group.removable.any():
            sets[group.width].append(group)
        else:
            sets[group.width, parts].append(group)
    return list(sets.values())
