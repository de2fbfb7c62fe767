"""Compares tensors inside a model whose number of outputs depends on its weights, such as a detector.

Its outputs alone prove little: there may be none, and a rounding error may change which candidates are kept.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from wlab.surgery.layers import Layer, Mask
from wlab.surgery.rng import seed_rngs
from wlab.surgery.stored_tensors import is_ordinary
from wlab.surgery.tracing.graph import Graph
from wlab.surgery.tracing.selections import SELECTING, call_site
from wlab.surgery.tracing.tracer import tensors_in

_SAMPLING = frozenset(("randperm", "randint", "multinomial"))


class InnerTensors(TorchDispatchMode):
    """Records the outputs of layers, and the inputs of thresholds and the like, that an edit must leave as they are.

    The pass after the edit is compared with the record. A layer's output that matches is replaced by the recorded one,
    so that what follows sees the same bits, and breaks ties in the same way.
    """

    def __init__(self, graph: Graph, layers: list[Layer], moved: Mask) -> None:
        """`moved` says for each label whether the edit touches it."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._places = {
            place for place, planes in graph.passing.items() if not any(moved[labels].any() for labels in planes)
        }
        self._layers = [layer for layer in layers if layer.module in self._places]
        self._record: dict[str, list[Tensor]] = defaultdict(list)
        self._calls: dict[str, int] = defaultdict(int)
        self._rounding: float | None = None  # set while comparing
        self.difference: str | None = None  # the first one of the latest comparison
        self.largest_change = 0.0

    @property
    def has_idle_layers(self) -> bool:
        """Whether a layer had nothing to work on, as a mask head without detections."""
        return not all(any(t.numel() for t in self._record.get(_output_of(layer), ())) for layer in self._layers)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for layer in self._layers:
                hooks.enter_context(layer.module.register_forward_hook(partial(self._after_layer, _output_of(layer))))
            yield

    @contextmanager
    def comparing(self, rounding: float) -> Iterator[None]:
        self._rounding, self.difference, self.largest_change = rounding, None, 0.0
        self._calls.clear()
        with self.recording():
            yield
        for place, tensors in self._record.items():
            if self._calls[place] < len(tensors):
                self._differs(f"{place} would no longer be computed")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in _SAMPLING:  # a dropout of another width has drawn another number of values
            seed_rngs(0)
        if name in SELECTING and (site := call_site(name)) in self._places:
            for tensor in tensors_in(args):
                self._see(f"the input of {site}", tensor)
        return func(*args, **(kwargs or {}))

    def _after_layer(self, place: str, module: nn.Module, args: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor) or (recorded := self._see(place, output)) is None:
            return None
        return torch.empty_like(output).copy_(recorded)

    def _see(self, place: str, tensor: Tensor) -> Tensor | None:
        """Returns the recorded tensor if this one matches it."""
        if not tensor.is_floating_point() or not is_ordinary(tensor):
            return None
        with _disable_current_modes():
            values = tensor.detach().to("cpu", copy=True)
            if self._rounding is None:
                self._record[place].append(values)
                return None
            earlier, number = self._record.get(place, []), self._calls[place]
            self._calls[place] += 1
            if number >= len(earlier) or earlier[number].shape != values.shape:
                self._differs(f"{place} would change in size")
                return None
            change, allowed = change_and_limit(earlier[number], values, self._rounding)
        self.largest_change = max(self.largest_change, change)
        if change > allowed:
            self._differs(f"{place} would change by up to {change:.3g}")
            return None
        return earlier[number]

    def _differs(self, how: str) -> None:
        self.difference = self.difference or how


def _output_of(layer: Layer) -> str:
    return f"the output of {layer}"


def change_and_limit(before: Tensor, after: Tensor, rounding: float) -> tuple[float, float]:
    """The largest difference, and how much of it rounding explains. An offset, like a class prior, hides little."""
    if not before.numel():
        return 0.0, 0.0
    low, high = map(float, before.nan_to_num(0, 0, 0).aminmax())
    size = max(-low, high)
    limit = rounding * (min(size, high - low) + size / 100) + 1e-6
    return float((before - after).nan_to_num_(0, 0, 0).abs_().max()), limit
