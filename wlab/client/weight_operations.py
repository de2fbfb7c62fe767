"""The client's weight operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from wlab.client.calls import Calls, Ids, Safeguards, build, checked, flattened, id_list
from wlab.client.results import Reply
from wlab.errors import UsageError
from wlab.protocol import wlab_v1_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WeightOperations(Calls):
    def freeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        bias: bool = False,
        weights: bool = False,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Hold neurons bit-identical: all of each, or only its `bias`, its `weights`, or those from `incoming`."""
        if bias and (weights or incoming is not None):
            raise UsageError(
                "Freeze the bias, or weights, or with neither option the whole neuron.", code="conflicting_options"
            )
        operation = "FREEZE_BIAS" if bias else "FREEZE_INCOMING" if weights or incoming is not None else "FREEZE"
        return self._operate(operation, layer, neurons, where, safeguards, heads, incoming=incoming)

    def unfreeze(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("UNFREEZE", layer, neurons, where, safeguards, heads, incoming=incoming)

    def lr(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        factor: float,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Scale these neurons' updates. 1 is normal."""
        return self._operate("RATE", layer, neurons, where, safeguards, heads, incoming=incoming, factor=factor)

    def zero(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        incoming: int | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("ZERO", layer, neurons, where, safeguards, heads, incoming=incoming)

    def reinit(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        return self._operate("REINIT", layer, neurons, where, safeguards, heads)

    def override(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        weights: Any = None,
        biases: Any = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Write a row of `weights`, or one of `biases`, for each neuron in the order given. Nesting is flattened."""
        if (weights is None) == (biases is None):
            raise UsageError("Give either weights or biases.", code="conflicting_options")
        operation, values = ("OVERRIDE_BIASES", biases) if weights is None else ("OVERRIDE_WEIGHTS", weights)
        return self._operate(operation, layer, neurons, None, safeguards, values=flattened(values))

    def prune(
        self,
        layer: int | str,
        neurons: Ids | None = None,
        *,
        where: str | None = None,
        heads: Ids | None = None,
        **safeguards: Unpack[Safeguards],
    ) -> Reply:
        """Remove neurons, and all that is coupled to them."""
        return self._operate("PRUNE", layer, neurons, where, safeguards, heads)

    def grow(self, layer: int | str, count: int, **safeguards: Unpack[Safeguards]) -> Reply:
        """Append neurons. The model's outputs stay the same."""
        return self._operate("GROW", layer, None, None, safeguards, count=count)

    def sort(self, layer: int | str, by: str, **safeguards: Unpack[Safeguards]) -> Reply:
        """Reorder a layer by a falling column of `neurons`. The model's outputs stay the same."""
        return self._operate("SORT", layer, None, None, safeguards, statistic=by)

    def _operate(
        self,
        operation: str,
        layer: int | str,
        neurons: Ids | None,
        where: str | None,
        safeguards: Safeguards,
        heads: Ids | None = None,
        **more: Any,
    ) -> Reply:
        if neurons is not None and where is not None:
            raise UsageError("Choose neurons by id or by a condition, not both.", code="conflicting_options")
        if heads is not None and (neurons is not None or where is not None):
            raise UsageError("Choose heads or neurons, not both.", code="conflicting_options")
        where, more["heads"] = checked(where, neurons=True), id_list(heads)
        edit = build(
            pb.WeightEdit, operation=operation, layer=str(layer), neurons=id_list(neurons), where=where, **more
        )
        return self._edit(safeguards, weights=edit)
