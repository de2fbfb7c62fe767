"""A model and its optimizer, seen as layers of neurons."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wlab.surgery.copies.best import BestCopies
from wlab.surgery.copies.evidence import Pair
from wlab.surgery.copies.following import Followers
from wlab.surgery.copies.registry import CopyRegistry
from wlab.surgery.copies.search import Copy
from wlab.surgery.copies.walk import Variables
from wlab.surgery.ema import EMA
from wlab.surgery.freezing import Rates, UpdateScaler, scalers_for, whole_scalers
from wlab.surgery.isolation import preserve_state
from wlab.surgery.layer_lookup import LayerLookup
from wlab.surgery.layers import Layer, find_layers, head_layers, plain_name, tensors_by_every_name, unwrap
from wlab.surgery.model_state import ModelState
from wlab.surgery.optimizers.bias_correction import BiasCorrection
from wlab.surgery.optimizers.combined import trained_by, trainers_of
from wlab.surgery.optimizers.loading import load_in_place, load_wrapper_states, wrapper_states, wrappers_of
from wlab.surgery.optimizers.named_state import NamedOptimizerState, layout_of, lost_state, name_in
from wlab.surgery.optimizers.wrapped import group_sizes, innermost
from wlab.surgery.reshaping.config_search import configs_state, load_configs
from wlab.surgery.rng import CPU
from wlab.surgery.rollback.transaction import Transaction
from wlab.surgery.tracing.graph import Graph
from wlab.surgery.tracing.tracer import trace
from wlab.surgery.whole_freeze import WholeFreeze


class Network(LayerLookup):
    """A model, its optimizer and its traced graph, with the per-neuron settings that apply to each update.

    `forward` runs the model on an example batch of `samples` samples. It is traced again after every change of shape.

    `variables` is given for a user's own loop, and lists the script's variables. Copies of the weights are looked for
    from there, and the script may change the optimizer between two steps.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        forward: Callable[[], object],
        device: torch.device = CPU,
        samples: int = 1,
        variables: Callable[[], Variables] | None = None,
    ) -> None:
        self.model = unwrap(model)
        self.optimizer = optimizer
        self.device = device
        self.compiled = any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())
        self.forward = forward
        self._own_loop = variables is not None
        self._copies = CopyRegistry(self.model, variables, self._called_modules)
        self._copies.find(optimizer)
        self._counted_tensors = len(list(self.model.parameters()))
        self.followers = Followers()  # the copies of the weights, while an edit or a load is under way
        self.layers = find_layers(self.model, self._copies.inside)
        self.by_id = {layer.id: layer for layer in self.layers + head_layers(self.layers)}
        self._traced_layers = [*self.by_id.values(), *self._layers_of_copies()]
        self.rates = {layer.id: Rates.normal(layer.neurons) for layer in self.by_id.values()}
        # Whether it is frozen, and its learning rate factor, by the name of a norm or parameter that is in no layer.
        self.whole_rates: dict[str, tuple[bool, float]] = {}
        self.bias_correction = BiasCorrection(optimizer)
        self.ema = EMA()
        self._trained = trained_by(optimizer)
        self._group_sizes = group_sizes(optimizer)
        self._optimizer_changes = 0
        self._named_state = NamedOptimizerState()
        self.load_notes: list[str] = []  # what the latest load could not bring back
        self._scalers: list[UpdateScaler] = []
        self.hides_gradients = False  # set by a caller that calls `hide_frozen_gradients` before each update
        self.samples = samples
        self.graph, following_ops = trace(self.model, self._traced_layers, forward, device)
        if self.graph.carried:  # the first trace found hidden state, and the second can follow it
            self.graph = self.retrace()
        following_ops.annotate(self.model, self.graph)
        self.first_shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        self.model_state = ModelState(self.model, device)

    def _layers_of_copies(self) -> list[Layer]:
        """Only the tracer knows these, since the forward pass may run a copy that is inside the model."""
        found = [layer for layer in find_layers(self.model) if id(layer.module) in self._copies.inside]
        found = [replace(layer, id=number) for number, layer in enumerate(found, len(self.layers))]
        return found + head_layers(found)

    def before_update(self, optimizer: Optimizer | None = None) -> None:
        """With one of several optimizers, this is for its parameters alone."""
        chosen = self._updated_by(optimizer)
        self.bias_correction.save(self._corrected_by(optimizer))
        for scaler in self._scalers:
            if chosen(scaler.part.tensor):
                scaler.save()

    def hide_frozen_gradients(self) -> None:
        """Call this last before the optimizer's step. `after_update` shows them again."""
        for scaler in self._scalers:
            if isinstance(scaler, WholeFreeze):
                scaler.hide_gradient()

    def show_frozen_gradients(self) -> None:
        """For an update that has failed."""
        for scaler in self._scalers:
            if isinstance(scaler, WholeFreeze):
                scaler.show_gradient()

    def after_update(self, optimizer: Optimizer | None = None) -> None:
        """Apply bias correction, freezes and factors, and update the EMA. Call it before the learning rate changes."""
        chosen = self._updated_by(optimizer)
        self.bias_correction.apply(self._corrected_by(optimizer))
        for scaler in self._scalers:
            if chosen(scaler.part.tensor) or not isinstance(scaler.part.tensor, nn.Parameter):
                scaler.apply()
        self.ema.update()

    def _updated_by(self, optimizer: Optimizer | None) -> Callable[[Tensor], bool]:
        if optimizer is None or optimizer is self.optimizer or not self._scalers:
            return lambda tensor: True
        return set(trained_by(optimizer)).__contains__

    def _corrected_by(self, optimizer: Optimizer | None) -> Callable[[Tensor], bool]:
        """The ages of reset weights count the updates of the first optimizer that has them."""
        if optimizer is None or optimizer is self.optimizer:
            return lambda tensor: True
        return lambda tensor: trainers_of(self.optimizer, tensor)[:1] == [optimizer]

    @property
    def in_own_loop(self) -> bool:
        return self._own_loop

    @property
    def has_freezes(self) -> bool:
        """Or learning rate factors."""
        return bool(self._scalers)

    def restore_frozen_buffers(self) -> None:
        """A forward pass changes the running statistics of a norm, whether an update follows or not."""
        for scaler in self._scalers:
            if not isinstance(scaler.part.tensor, nn.Parameter):
                scaler.apply()

    def use(self, tx: Transaction, optimizer: Optimizer) -> None:
        """Switch to another optimizer over the same parameters."""
        tx.set_attribute(self, "optimizer", optimizer)
        self.bias_correction.use(tx, optimizer)
        self.set_rates(tx, {})

    def change_optimizer(self, optimizer: Optimizer) -> None:
        """The script has replaced its optimizer, or changed its parameter groups. Call this between two steps."""
        known = set(self._trained)
        self._trained = self._trained + [parameter for parameter in trained_by(optimizer) if parameter not in known]
        self._group_sizes = group_sizes(optimizer)
        self._optimizer_changes += 1
        with Transaction() as tx:
            self._named_state.hand_over(tx, optimizer, self._tensors())
            self.use(tx, optimizer)

    def notice_groups(self) -> int:
        """Follow any parameters that the script has added to its optimizer. Returns how often that has changed."""
        if self._own_loop and self._group_sizes != group_sizes(self.optimizer):
            self.change_optimizer(self.optimizer)
        return self._optimizer_changes

    @property
    def best_copies(self) -> BestCopies:
        return self._copies.best

    @contextmanager
    def with_copies(self, known: Collection[str] = (), *, loads: bool = False) -> Iterator[Followers]:
        """Look for the copies of the weights. Whatever changes the weights in this block changes them too."""
        self.notice_groups()
        self.followers = Followers([*self._copies.find(self.optimizer, known), *self._waiting_state()])
        try:
            with self.best_copies.watching(self.followers, self._tensors(), loads=loads):
                yield self.followers
        finally:
            self.followers = Followers()

    def _waiting_state(self) -> list[Copy]:
        named = self._tensors()
        pairs = [
            Pair(named[name], value)
            for key, entry in self._named_state.waiting.items()
            for name in [name_in(key)]
            for value in entry["state"].values()
            if name in named and isinstance(value, Tensor) and value.shape == named[name].shape
        ]
        return [Copy("", "statistics", pairs, in_optimizer=True)]

    def hold_slow_weights(self, tx: Transaction) -> None:
        """Give the frozen values to the copies that are written back into the model, as Lookahead's are."""
        for scaler in self._scalers:
            self.followers.write(tx, scaler.part, *scaler.held, slow_only=True)

    def _called_modules(self) -> set[nn.Module]:
        called: set[nn.Module] = set()
        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
            with preserve_state(self.model, self.device), torch.no_grad():
                self.forward()
        return called

    def new_layer_ids(self, state: dict[str, Any]) -> dict[int, int] | None:
        """The present id of each layer in a state dict that counted those of copies too. None for any other."""
        if not self._own_loop or "optimizer_layout" in state or not self._copies.inside:
            return None
        now = {layer.module: layer.id for layer in self.layers}
        ids = {old.id: now[old.module] for old in find_layers(self.model) if old.module in now}
        return ids | {~old: ~new for old, new in ids.items()}

    def trained(self) -> dict[str, Tensor]:
        """The parameters that the optimizer has, or has had, by name."""
        self.notice_groups()
        trained = set(self._trained)
        return {plain_name(name): tensor for name, tensor in self._tensors().items() if tensor in trained}

    def is_in_a_copy(self, module: nn.Module) -> bool:
        return id(module) in self._copies.inside

    def stored(self, parameter: Tensor) -> Tensor:
        """The parameter that the optimizer knows, in place of one that FSDP has gathered."""
        return parameter

    def count_parameters(self) -> int:
        """Those of a copy inside the model do not count."""
        parameters = list(self.model.parameters())
        if len(parameters) != self._counted_tensors:  # the script has added a module, which may be a copy
            self._counted_tensors = len(parameters)
            self._copies.find(self.optimizer)
        return sum(p.numel() for p in parameters if id(p) not in self._copies.inside)

    def count_flops(self) -> float:
        """The FLOPs of the forward pass, per sample."""
        return self.graph.flops / self.samples

    def running_alone(self) -> AbstractContextManager[None]:
        """Wraps a forward pass that wlab makes only for its shapes, and in which other ranks have no part."""
        return nullcontext()

    def retrace(self) -> Graph:
        return trace(self.model, self._traced_layers, self.forward, self.device, self.graph.carried)[0]

    def trace_new_calls(self) -> None:
        """Trace again, because `forward` now runs more of the model than it did."""
        self.graph, following_ops = trace(
            self.model, self._traced_layers, self.forward, self.device, self.graph.carried
        )
        following_ops.annotate(self.model, self.graph)

    def set_rates(self, tx: Transaction, rates: dict[int, Rates]) -> None:
        """Replace the freezes and learning rate factors of these layers.

        Call it after any change of shape too, because it rebuilds the update scalers.
        """
        tx.set_attribute(self, "rates", self.rates | rates)
        scalers = []
        for layer in self.by_id.values():
            scalers += scalers_for(layer, self.rates[layer.id], self.optimizer)
        if self.whole_rates:
            scalers += whole_scalers(tensors_by_every_name(self.model), self.whole_rates, self.optimizer)
        if self.hides_gradients:
            scalers = [WholeFreeze.in_place_of(scaler, self.optimizer) for scaler in scalers]
        tx.set_attribute(self, "_scalers", scalers)
        self.bias_correction.freeze(tx, scalers)

    def forget_shapes(self, tx: Transaction) -> None:
        """Drop what torch has cached about the old shapes."""
        torch.clear_autocast_cache()
        if self.compiled:  # otherwise it falls back to eager from the eighth resize
            tx.on_commit(torch.compiler.reset)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                tx.on_commit(module.flatten_parameters)

    def _tensors(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        named = {name: self.stored(tensor) for name, tensor in named.items()}
        known = set(map(id, named.values()))
        return named | {f"optimizer:{i}": p for i, p in enumerate(self._trained) if id(p) not in known}

    def resized_attributes(self) -> dict[tuple[str, str], Any]:
        return self.model_state.resized_attributes()

    def state_dict(self) -> dict[str, Any]:
        """Everything about the model, the optimizer and the copies of the weights. The tensors are the live ones."""
        state, named = self.core_state(), self._tensors()
        if wrappers_of(self.optimizer):
            state["optimizer_wrappers"] = wrapper_states(self.optimizer, named)
        if copies := Followers(self._copies.find(self.optimizer, with_last=True)).state_dict(named):
            state["copies"] = copies
        if configs := configs_state(self.model):
            state["configs"] = configs
        if self._own_loop:
            state["optimizer_layout"] = layout_of(self.optimizer, named)
            state["optimizer_waiting"] = self._named_state.waiting
        return state

    def core_state(self) -> dict[str, Any]:
        """The part of the state dict that every run has."""
        self.notice_groups()
        return {
            **self.model_state.state_dict(self._tensors()),
            "optimizer": innermost(self.optimizer).state_dict(),
            "rates": {layer: rates.to_dict() for layer, rates in self.rates.items()},
            "youth": self._ages(),
            "averages": self.ema.state(self._tensors()),
        } | ({"whole_rates": dict(self.whole_rates)} if self.whole_rates else {})

    def _ages(self) -> dict[str, Any]:
        """Tensor by tensor, since each needs a working array of its own size."""
        ages: dict[str, Any] = {}
        for name, tensor in self._tensors().items():
            ages |= self.bias_correction.state({name: tensor})
        return ages

    def notes_on_loading(self, state: dict[str, Any]) -> list[str]:
        """What a load of this state dict cannot bring back."""
        self.notice_groups()
        return lost_state(self.optimizer, state, self._tensors())

    def load_state_dict(self, state: dict[str, Any], tx: Transaction) -> None:
        """Large tensors may be `StoredTensor`s. A caller that has the state's "graph" may add it, to save a trace."""
        copies = state.get("copies", {})
        known = [name for name, stored in copies.items() if stored["kind"] == "weights"]
        with self.with_copies(known, loads=True) as followers:
            if reshaped := self._load_model(tx, state):
                load_configs(tx, self.model, state.get("configs"))
            self._load_optimizer(tx, state)
            left_alone = self.best_copies.left_alone(followers, copies, self._tensors())
            followers.load_state_dict(tx, copies, self._tensors(), state["tensors"], left_alone)
        self.bias_correction.load_state(tx, state.get("youth", {}), self._tensors())
        self.ema.load_state(tx, state.get("averages", {}), self._tensors())
        if reshaped:
            self.forget_shapes(tx)
        else:
            torch.clear_autocast_cache()
        tx.set_attribute(self, "graph", state.get("graph") or self.retrace())
        tx.set_attribute(self, "whole_rates", dict(state.get("whole_rates", {})))
        self.set_rates(tx, {layer: Rates.from_dict(rates) for layer, rates in state["rates"].items()})

    def _load_model(self, tx: Transaction, state: dict[str, Any]) -> bool:
        """Returns whether a shape has changed."""
        return self.model_state.load(tx, state, self._tensors(), self.followers, own_loop=self._own_loop)

    def _load_optimizer(self, tx: Transaction, state: dict[str, Any]) -> None:
        if self._own_loop:
            tx.set_attribute(self, "load_notes", self.notes_on_loading(state))
            self._named_state.load(tx, self.optimizer, state, self._tensors())
        else:
            load_in_place(tx, self.optimizer, state["optimizer"])
        load_wrapper_states(tx, self.optimizer, state.get("optimizer_wrappers", []), self._tensors())
