"""The ways in which a module, a dict or a list could line up with the model's tensors, by names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from wlab.surgery.copies.evidence import Pair, is_dense
from wlab.surgery.copies.walk import is_a, items_of
from wlab.surgery.layers import plain_name
from wlab.surgery.optimizers.combined import parts_of, trained_by


class Alignment(NamedTuple):
    scope: str  # the path of the submodule that it would be a copy of
    pairs: list[Pair]
    modules: tuple[tuple[nn.Module, nn.Module], ...] = ()  # the model's, and the copy's


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {plain_name(name): tensor for name, tensor in named if is_dense(tensor)}


def parameters_of(module: nn.Module) -> list[Tensor]:
    """By `named_parameters`, since some models override `parameters` to return groups."""
    return [parameter for _, parameter in module.named_parameters() if is_dense(parameter)]


def _signature(module: nn.Module) -> tuple[Any, ...]:
    return tuple((plain_name(name), p.shape) for name, p in module.named_parameters() if is_dense(p))


def _name_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", plain_name(name))


class Sources:
    """The model's tensors, indexed in each way that a copy may refer to them."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, left_out: Collection[int]) -> None:
        """`left_out` has the ids of the tensors and modules of copies that live inside the model."""
        self._model, self._optimizer, self._left_out = model, optimizer, left_out
        self.modules = {plain_name(path): m for path, m in model.named_modules() if id(m) not in left_out}
        self.named = {name: tensor for name, tensor in tensors_of(model).items() if id(tensor) not in left_out}
        self.by_id = {id(tensor): tensor for tensor in self.named.values()}
        self.shapes = {tensor.shape for tensor in self.named.values()}

    @cached_property
    def _by_signature(self) -> dict[tuple[Any, ...], list[str]]:
        found = defaultdict(list)
        for path, module in self.modules.items():
            names = {name for name, p in tensors_of(module).items() if id(p) in self.by_id}
            found[tuple(entry for entry in _signature(module) if entry[0] in names)].append(path)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, Tensor]]]:
        """By a tensor's name within any module above it, with no separators: that module's path, and the tensor."""
        found = defaultdict(list)
        tied = ((plain_name(name), p) for name, p in self._model.named_parameters(remove_duplicate=False))
        for name, tensor in (self.named | {name: p for name, p in tied if id(p) in self.by_id}).items():
            steps = name.split(".")
            for cut in range(len(steps)):
                found["".join(_name_words(".".join(steps[cut:])))].append((".".join(steps[:cut]), tensor))
            if steps[-1] == "weight" and tensor.ndim > 1:  # a layer's name may stand for its weight
                found["".join(_name_words(".".join(steps[:-1])))].append(("", tensor))
        return found

    @cached_property
    def _by_key(self) -> dict[int, Tensor]:
        weights = {id(module): module._parameters.get("weight") for module in self.modules.values()}
        return self.by_id | {key: self.by_id[id(weight)] for key, weight in weights.items() if id(weight) in self.by_id}

    @cached_property
    def _by_shapes(self) -> dict[tuple[Any, ...], list[tuple[str, list[Tensor]]]]:
        found = defaultdict(list)
        for scope, order in self._orders():
            if tensors := [tensor for tensor in order if id(tensor) not in self._left_out and is_dense(tensor)]:
                found[tuple(tensor.shape for tensor in tensors)].append((scope, tensors))
        return found

    def _orders(self) -> Iterator[tuple[str, list[Tensor]]]:
        """The orders in which a script may list tensors."""
        for path, module in self.modules.items():
            parameters, buffers = parameters_of(module), list(filter(is_dense, module.buffers()))
            stored = [
                tensor
                for _, inner in module.named_modules(remove_duplicate=False)
                for name, tensor in (inner._parameters | inner._buffers).items()
                if tensor is not None and is_dense(tensor) and name not in inner._non_persistent_buffers_set
            ]
            for order in (parameters, stored, parameters + buffers):
                yield path, order
                yield path, [tensor for tensor in order if tensor.is_floating_point()]
            yield path, [parameter for parameter in parameters if parameter.requires_grad]
            yield path, [parameter for parameter in parameters if parameter.ndim > 1]
        yield "", list(self._model.buffers())
        for optimizer in (self._optimizer, *parts_of(self._optimizer)):
            yield "", trained_by(optimizer)
        for group in self._optimizer.param_groups:
            yield "", group["params"]

    def of_module(self, module: nn.Module) -> list[Alignment]:
        signature, theirs = _signature(module), tensors_of(module)
        found = []
        for path in self._by_signature.get(signature, ()) if signature else ():
            original = self.modules[path]
            ours = {name: t for name, t in tensors_of(original).items() if name in theirs and t is not theirs[name]}
            pairs = [Pair(tensor, theirs[name]) for name, tensor in ours.items() if tensor.shape == theirs[name].shape]
            inner = {plain_name(name): child for name, child in module.named_modules()}
            outer = {plain_name(name): child for name, child in original.named_modules()}
            modules = tuple(
                (child, inner[name]) for name, child in outer.items() if inner.get(name, child) is not child
            )
            if pairs:
                found.append(Alignment(path, pairs, modules))
        return found

    def of_list(self, tensors: list[Tensor]) -> list[Alignment]:
        orders = self._by_shapes.get(tuple(tensor.shape for tensor in tensors), ())
        return [Alignment(scope, list(map(Pair, order, tensors))) for scope, order in orders]

    def of_names(self, named: dict[str, Tensor]) -> list[list[Alignment]]:
        """The keys may have a prefix or a suffix, and other separators. Each prefix and suffix is a copy of its own."""
        groups: dict[tuple[Any, ...], dict[str, Pair]] = defaultdict(dict)
        for key, tensor in named.items():
            words = _name_words(key) if tensor.shape in self.shapes else []
            for start in range(len(words)):
                for end in range(start + 1, len(words) + 1):
                    for scope, source in self._by_name.get("".join(words[start:end]), ()):
                        if source.shape == tensor.shape:
                            groups[scope, tuple(words[:start]), tuple(words[end:])][key] = Pair(source, tensor)
        chosen: dict[frozenset[str], list[Alignment]] = {}
        taken: set[str] = set()
        for (scope, *_), pairs in sorted(groups.items(), key=lambda group: -len(group[1])):
            if frozenset(pairs) in chosen or taken.isdisjoint(pairs):
                chosen.setdefault(frozenset(pairs), []).append(Alignment(scope, list(pairs.values())))
                taken.update(pairs)
        return list(chosen.values())

    def of_parameters(self, items: list[tuple[Any, Any]]) -> dict[str, list[Alignment]]:
        """For a dict keyed by parameters, layers, their ids or numbers in an optimizer. An item may be a dict too."""
        numberings = [self._by_key]
        if all(type(key) is int and is_a(item, dict) for key, item in items):
            numberings += [dict(enumerate(trained_by(part))) for part in parts_of(self._optimizer)]
        found = defaultdict(list)
        for numbering in numberings:
            fields = defaultdict(list)
            for key, item in items:
                source = numbering.get(key if type(key) is int else id(key))
                for field, tensor in items_of(item) if is_a(item, dict) else [("", item)]:
                    if source is not None and type(field) is str and is_dense(tensor) and tensor.ndim:
                        fields[field].append(Pair(source, tensor))
            for field, pairs in fields.items():
                if all(pair.source.shape == pair.tensor.shape for pair in pairs):
                    found[field].append(Alignment("", pairs))
        return found
