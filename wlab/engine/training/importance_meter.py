"""Measures the neurons' importance from the gradients of a training step."""

from torch import Tensor

from wlab.engine.training.host_copies import to_host_soon
from wlab.engine.training.state import State
from wlab.surgery.shrinking.importance import Importance


class ImportanceMeter:
    def __init__(self, state: State) -> None:
        self._state = state
        self._importance: Importance | None = None
        self._products: Tensor | None = None
        self.is_due = False

    def begin(self) -> None:
        state, self._products = self._state, None
        is_shrinking = state.shrink is not None and state.shrink.has_rounds
        self.is_due = (is_shrinking or state.neurons.wants_importance(state.step)) and not state.sharded

    def take_gradients(self) -> None:
        """Call this ahead of the step's sync."""
        network, device = self._state.network, self._state.device
        if self._importance is None or self._importance.graph is not network.graph:
            self._importance = Importance(network)
        products = self._importance.products([weight.grad for weight in self._importance.weights], device)
        self._products = to_host_soon(products, device)

    def after_update(self) -> None:
        products, self._products = self._products, None
        if products is None or self._importance is None:
            return
        by_label = self._importance.of_batch(products)
        layers = [] if by_label is None else [(x, by_label) for x in self._state.network.layers]
        self._state.neurons.add_importance({x.id: self._importance.of_layer(values, x) for x, values in layers})
