"""A model under FSDP2 and its optimizer, seen as layers of neurons. Each rank has one of these."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab.errors import Refused
from wlab.surgery.copies.registry import CopyRegistry
from wlab.surgery.copies.search import Copy
from wlab.surgery.layers import Layer, plain_name
from wlab.surgery.network import Network
from wlab.surgery.optimizers.combined import parts_of
from wlab.surgery.optimizers.loading import wrappers_of
from wlab.surgery.optimizers.named_state import name_in
from wlab.surgery.optimizers.state import holds_weights
from wlab.surgery.optimizers.wrapped import innermost
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.sharding import loading
from wlab.surgery.sharding.parts import ShardedLayer
from wlab.surgery.sharding.ranks import Ranks
from wlab.surgery.sharding.shards import has_plain_layout, is_sharded, is_sharded_like, local, sharded_like
from wlab.surgery.sharding.units import Units, reshard

RESHAPING = (
    "FSDP has fixed the shapes and the places of its shards. Stop the run, resume it in one process without "
    "`fully_shard`, and make the edit there. The guide docs/guides/fsdp.md shows the way back to FSDP"
)
RUNNING_ALONE = "under FSDP one rank cannot run the model or stop a step alone"


def why_unsupported(units: Units, optimizer: Optimizer) -> str | None:
    """Why wlab cannot follow the weights of this model, or None if it can."""
    if not units.parameters:
        return "FSDP manages none of the model's parameters"
    if not all(map(has_plain_layout, units.parameters.values())):
        return "wlab follows FSDP2 only on plain tensors, and without tensor parallelism"
    if wrappers_of(optimizer):
        return "under FSDP wlab cannot follow an optimizer that wraps another"
    return None


class ShardedNetwork(Network):
    """It is traced on placeholders, so that tracing gathers no weights and leaves FSDP's own state alone."""

    ranks: Ranks  # set when the ranks have joined

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        forward: Callable[[], object],
        device: torch.device,
        samples: int,
        units: Units,
    ) -> None:
        self.units = units
        with units.with_placeholders():
            super().__init__(model, optimizer, forward, device, samples)
            self.graph.replace_tensors(units.replaced)
        self._own_loop = True
        self._copies = _NoCopies(self.model, None, set)
        layers: dict[int, Layer] = {i: ShardedLayer(**vars(layer), network=self) for i, layer in self.by_id.items()}
        self.by_id, self._traced_layers = layers, list(layers.values())
        self.layers = [layers[layer.id] for layer in self.layers]

    def running_alone(self) -> AbstractContextManager[None]:
        return self.units.with_placeholders()

    def trace_new_calls(self) -> None:
        with self.units.with_placeholders():
            super().trace_new_calls()
            self.graph.replace_tensors(self.units.replaced)

    def stored(self, parameter: Tensor) -> Tensor:
        return self.units.sharded(parameter)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._tensors().items()}

    def before_edit(self) -> None:
        """Every rank calls this ahead of an edit of the weights."""
        for optimizer in map(innermost, parts_of(self.optimizer)):
            for parameter, state in optimizer.state.items():
                for key, value in state.items() if is_sharded(parameter) else ():
                    is_other = isinstance(value, Tensor) and value.ndim and not is_sharded_like(value, parameter)
                    if is_other or holds_weights(key):
                        raise Refused(
                            f"Under FSDP, wlab cannot edit the state {key!r} of {type(optimizer).__name__} along with "
                            "the weights. Use an optimizer whose state is sharded like the weights, such as AdamW.",
                            code="unsupported_by_run",
                        )
        reshard(self.model)

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """On rank 0. The sharded tensors are DTensors, whose other shards the other ranks must write."""
        reset = {name for names in self.ranks.collect(ShardedNetwork.reset_parameters_by_name) for name in names}
        return self.own_state_dict(reset)

    def reset_parameters_by_name(self) -> list[str]:
        """Those of whose weights this rank has some that need Adam's bias correction."""
        return [name for name, tensor in self._tensors().items() if tensor in self.bias_correction]

    def own_state_dict(self, reset: Collection[str]) -> dict[str, Any]:
        """On any rank. All ranks give the ages of the `reset` parameters, so that each is stored whole."""
        state = super().state_dict()
        for name, tensor in self._tensors().items():
            if name in reset and is_sharded(tensor) and (ages := self.bias_correction.ages(tensor)) is not None:
                state["youth"][name] = sharded_like(tensor, ages)
        return state

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        """Every rank must call this."""
        reshard(self.model)
        super().load_state_dict(state | {"graph": self.graph}, tx)

    def _load_model(self, tx: Transaction, state: dict[str, Any]) -> bool:
        live, saved = self._tensors(), state["tensors"]
        sharded = [name for name in saved if is_sharded(live.get(name))]
        for name in sharded:
            if live[name].shape != saved[name].shape:
                raise Refused(
                    f"{plain_name(name)} is {list(saved[name].shape)} in the checkpoint, and {list(live[name].shape)} "
                    "in the model, and FSDP cannot change a shape. Start the script with the checkpoint's shapes: "
                    "`wlab.load_shapes` sets them ahead of `fully_shard`.",
                    code="run_incompatible",
                )
        for name in sharded:
            tx.writable(local(live[name])).copy_(loading.own_part(saved[name], live[name]))
            tx.set_attribute(live[name], "grad", None)
        others = {name: values for name, values in saved.items() if not is_sharded(live.get(name))}
        return super()._load_model(tx, state | {"tensors": others})

    def _load_optimizer(self, tx: Transaction, state: dict[str, Any]) -> None:
        own = {key: loading.held_back(values) for key, values in state["optimizer"]["state"].items()}
        waiting = state.get("optimizer_waiting", {})
        waiting = {key: entry | {"state": loading.held_back(entry["state"])} for key, entry in waiting.items()}
        optimizer = state["optimizer"] | {"state": own}
        super()._load_optimizer(tx, state | {"optimizer": optimizer, "optimizer_waiting": waiting})
        for part in map(innermost, parts_of(self.optimizer)):
            for parameter, values in part.state.items():
                if isinstance(values, dict):
                    loading.place(values, parameter if isinstance(parameter, Tensor) else None)
        named = self._tensors()
        for key, entry in self._named_state.waiting.items():
            loading.place(entry["state"], named.get(name_in(key)))

    def _waiting_state(self) -> list[Copy]:
        """It follows only changes of shape."""
        return []


class _NoCopies(CopyRegistry):
    """A copy is recognised by its values, of which a rank has only a part."""

    def find(self, optimizer: Optimizer, known: Collection[str] = (), *, with_last: bool = False) -> list[Copy]:
        return []
