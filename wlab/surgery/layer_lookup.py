"""Finds the layers, neurons, heads and inputs that a user names, and refuses those that are not there."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from wlab import layer_patterns
from wlab.errors import Refused
from wlab.surgery.layers import Ints, Layer, ModelGroup
from wlab.surgery.tracing.graph import Coupling, Graph
from wlab.text import count, suggest


class LayerLookup:
    """The part of `Network` that only reads its layers and its graph."""

    model: nn.Module
    layers: list[Layer]
    graph: Graph

    def layer(self, key: int | str) -> Layer:
        """The layer with this id or dotted name. Digits are an id; `name:3` is the module named 3."""
        text = str(key).strip()
        if text.isascii() and text.removeprefix("-").isdigit():
            if len(text) < 10 and 0 <= int(text) < len(self.layers):
                return self.layers[int(text)]
            known = f"The ids are 0 to {len(self.layers) - 1}" if self.layers else "The model has no layers"
            raise Refused(f"There is no layer {text}. {known}; see `wlab layers`.", code="no_such_layer")
        name = text.removeprefix("name:")
        if isinstance(self.model, ModelGroup) and name.partition(".")[0] not in self.model:
            in_first_model = f"{next(iter(self.model))}.{name}"
            name = in_first_model if any(layer.name == in_first_model for layer in self.layers) else name
        for layer in self.layers:
            if name == layer.name:
                return layer
            if name == layer.norm_name:
                raise Refused(
                    f"{name!r} is not a layer: it is the norm of {layer}, and is edited with that layer.",
                    code="no_such_layer",
                )
        if layer_patterns.ids_of(text) or layer_patterns.matching(text, [layer.name for layer in self.layers]):
            raise Refused(
                f"{text!r} is a block, a pattern or a range, and this needs one layer. See `wlab layers --layer`.",
                code="no_such_layer",
            )
        names = (f"name:{layer.name}" if layer.name.isdigit() else layer.name for layer in self.layers)
        raise Refused(f"There is no layer named {name!r}. {suggest(name, names)}", code="no_such_layer")

    @staticmethod
    def neuron_ids(layer: Layer, ids: Sequence[int] | None) -> Ints:
        """Check these ids and drop duplicates, keeping their order. None means the whole layer."""
        if ids is None:
            return np.arange(layer.neurons, dtype=np.int64)
        size = layer.neurons
        for i in ids:
            if not 0 <= i < size:
                raise Refused(
                    f"There is no neuron {i} in {layer}: it has {count(size, 'neuron')}, 0 to {size - 1}.",
                    code="no_such_neuron",
                )
        return np.array(list(dict.fromkeys(ids)), dtype=np.int64)

    def head_neurons(self, layer: Layer, heads: Sequence[int]) -> Ints:
        """The neurons that make up these attention heads."""
        table = self.graph.heads_of(layer)
        if table is None:
            others = [other for other in self.layers if self.graph.heads_of(other) is not None]
            near = min(others, key=lambda other: abs(other.id - layer.id + 0.5), default=None)
            hint = f"They belong to the layers that make queries, keys and values, such as {near}."
            raise Refused(
                f"There are no attention heads in {layer}. {hint if near else 'Choose neurons instead.'}",
                code="no_such_head",
            )
        for head in heads:
            if not 0 <= head < len(table):
                has = f"{count(len(table), 'head')}, 0 to {len(table) - 1}"
                raise Refused(f"There is no head {head} in {layer}: it has {has}.", code="no_such_head")
        return np.unique(table[list(heads)])

    def input_features(self, layer: Layer, incoming: int, source: Layer | None = None) -> Ints:
        """The input features of `layer` that carry one incoming neuron.

        `incoming` is a position among all the incoming neurons, or a neuron id in `source` if that is given.
        """
        if source is not None:
            features = np.flatnonzero(self._reads_from(layer, source) == self.neuron_ids(source, [incoming])[0])
            if not len(features):
                raise Refused(
                    f"{str(layer).capitalize()} does not read neuron {incoming} of {source}.", code="no_such_neuron"
                )
            return features
        positions = self.graph.incoming(layer)
        if not 0 <= incoming <= positions.max():
            raise Refused(
                f"There is no incoming neuron {incoming} for {layer}: the ids are 0 to {positions.max()}.",
                code="no_such_neuron",
            )
        return np.flatnonzero(positions == incoming)

    def feeds(self, source: Layer, layer: Layer) -> bool:
        return source is not layer and bool((self._reads_from(layer, source) >= 0).any())

    def _reads_from(self, layer: Layer, source: Layer) -> Ints:
        """For each input feature of `layer`, the neuron of `source` that it carries, or -1."""
        axis, slot = self.graph.read_by(layer), self.graph.neuron_slot(source)
        if axis is None or slot is None:
            return np.full(layer.inputs, -1)
        neuron = np.full(len(self.graph.unit), -1)
        units = self.graph.units(slot, Coupling.SAME)
        if len(np.unique(units)) == len(units):  # by unit, so that both sides of a residual add are found
            neuron[units] = np.arange(slot.size)
            return neuron[self.graph.classes[Coupling.SAME][axis.labels]]
        neuron[slot.labels] = np.arange(slot.size)
        return neuron[axis.labels]
