"""Says which neurons and attention heads a prune has removed. Those may be more than the request named."""

from typing import NamedTuple

import numpy as np

from wlab.engine.edits.reply import LayerChange
from wlab.surgery.layers import Ints, Layer
from wlab.text import count, plural, ranges

_MAX_NAMED = 3  # layers


class Removed(NamedTuple):
    layer: Layer
    neurons: list[int]
    heads: list[int]

    @classmethod
    def of(cls, layer: Layer, change: LayerChange, heads: Ints | None) -> "Removed":
        """`heads` has the neurons of each head that the layer had before the prune."""
        gone = [] if heads is None else np.flatnonzero(np.isin(heads, change.neurons).all(axis=1)).tolist()
        return cls(layer, change.neurons, gone)

    def __str__(self) -> str:
        neurons = count(len(self.neurons), "neuron")
        if self.heads:
            return f"{plural(len(self.heads), 'head')} {ranges(self.heads)} ({neurons}) of {self.layer}"
        if len(self.neurons) == 1:
            return f"neuron {self.neurons[0]} of {self.layer}"
        return f"{neurons} ({ranges(self.neurons)}) of {self.layer}"


def describe(removed: list[Removed]) -> str:
    if len(removed) <= _MAX_NAMED:
        return " and ".join(map(str, removed))
    neurons = count(sum(len(part.neurons) for part in removed), "neuron")
    layers = f"{len(removed):,} layers ({ranges(part.layer.id for part in removed)})"
    if not all(part.heads for part in removed):
        return f"{neurons} of {layers}"
    if all(part.heads == removed[0].heads for part in removed):
        return (
            f"{plural(len(removed[0].heads), 'head')} {ranges(removed[0].heads)} of each of {layers}, {neurons} in all"
        )
    return f"{count(sum(len(part.heads) for part in removed), 'head')} ({neurons}) of {layers}"
