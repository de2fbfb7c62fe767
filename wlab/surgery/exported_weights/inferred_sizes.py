"""Works out the size attributes of the user's modules from how a load has changed the shapes of their tensors.

A live edit tries values and checks the outputs. A load has no example input, so it goes by each attribute's old value,
its name, and how the module's code uses it.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from wlab.surgery.exported_weights.attribute_uses import HEAD_COUNT, Uses, uses_in
from wlab.surgery.exported_weights.resized_attention import OldShapes, Size, attention_in, size_along
from wlab.surgery.exported_weights.writing import Settings
from wlab.surgery.isolation import is_users, own_attributes
from wlab.surgery.layers import is_norm, plain_name
from wlab.surgery.reshaping import sizes

_WIDTH = re.compile(r"dim|size|emb|chan|feat|width|hid|model|planes|filters|units|flat|shape|split|inp|^(d|c|ch)$")
_NO_WIDTH = re.compile(
    r"head|kernel|patch|window|shift|im(a?)g|batch|vocab|block|seq|len|stride|pool|grid|layer|pos|pad|group|step|^[hwt]$"
)
_HEADS_WIDTH = re.compile(r"all_head_size|inner_dim|split_size|attn_dim")


class Inferred(NamedTuple):
    settings: Settings
    doubts: list[str]  # the attributes for which the shapes allow several values


def infer_sizes(model: nn.Module, old_shapes: OldShapes) -> Inferred:
    """Call this when the tensors have their new shapes, and the attributes still have their old values."""
    inference = _Inference(model, old_shapes)
    settings = {plain_name(path): inference.sizes_of(path, module) for path, module in model.named_modules()}
    return Inferred(settings, inference.doubts)


class _Inference:
    def __init__(self, model: nn.Module, old_shapes: OldShapes) -> None:
        self._model, self._old_shapes = model, old_shapes
        self._uses: Callable[[type], Uses] = cache(uses_in)
        self._attention = {m: found for m in model.modules() if (found := attention_in(m, old_shapes))}
        self.doubts: list[str] = []

    def sizes_of(self, path: str, module: nn.Module) -> dict[str, Any]:
        owner = self._owner(path)
        if not any(id(tensor) in self._old_shapes for tensor in (*owner.parameters(), *owner.buffers())):
            return {}
        found = sizes.from_tensors(module) if owner is module else {}
        if owner is not module and (is_norm(module) or isinstance(module, nn.Unflatten)):
            names = [name for name in sizes.SIZES if sizes.is_size(vars(module).get(name))]
            return {name: self._first_resized(path, name, owner, vars(module)[name]) for name in names}
        if not is_users(module):
            return found
        found = self._head_counts(module, owner) | found
        for name in own_attributes(module):
            value = vars(module)[name]
            if name not in found and sizes.is_size(value) and self._is_width(module, name):
                if isinstance(value, int):
                    found[name] = self._resized(path, name, owner, value)
                else:
                    found[name] = [self._resized(path, name, owner, item) for item in value]
        return found

    def _owner(self, path: str) -> nn.Module:
        """The module, or the nearest one above it that has weights."""
        while path and not [*(module := self._model.get_submodule(path)).parameters(), *module.buffers()]:
            path = path.rpartition(".")[0]
        return self._model.get_submodule(path)

    def _head_counts(self, module: nn.Module, owner: nn.Module) -> dict[str, int]:
        """A module that holds several attention blocks follows them only if they agree."""
        options = [self._attention[inner].head_counts(module) for inner in owner.modules() if inner in self._attention]
        return options[0] if options and all(option == options[0] for option in options) else {}

    def _is_width(self, module: nn.Module, name: str) -> bool:
        if _HEADS_WIDTH.fullmatch(name):
            return True
        if _NO_WIDTH.search(name.lower()) or HEAD_COUNT.fullmatch(name) or name in ("d_k", "d_v"):
            return False
        if name in ("in_features", "out_features") and hasattr(module, "base_layer"):  # a layer of PEFT
            return False
        uses = self._uses(type(module))
        return name in uses.shapes or (name not in uses.scales and bool(_WIDTH.search(name.lower())))

    def _first_resized(self, path: str, name: str, owner: nn.Module, value: Any) -> Any:
        if isinstance(value, int):
            return self._resized(path, name, owner, value)
        return [self._resized(path, name, owner, value[0]), *value[1:]]

    def _resized(self, path: str, name: str, owner: nn.Module, old: int) -> int:
        module = self._model.get_submodule(path)
        is_read = not is_users(module) or name in self._uses(type(module)).read
        if (attention := self._attention.get(module)) and (is_read or _HEADS_WIDTH.fullmatch(name)):
            widths = [attention.keys, attention.queries] if "kv" in name else [attention.queries, attention.keys]
            if same := [width.new for width in widths if width.old == old]:
                return same[0]
        for rnn in owner.modules():
            if isinstance(rnn, nn.RNNBase | nn.RNNCellBase) and rnn.hidden_size == old and "hid" in name:
                return int(sizes.from_tensors(rnn).get("hidden_size", old))
        options = Counter(size.new for size in self._sizes_in(owner) if size.old == old)
        new = options.most_common(1)[0][0] if options else old
        if len(options) > 1 and (not is_users(module) or name in self._uses(type(module)).shapes):
            self.doubts.append(f"{plain_name(f'{path}.{name}').lstrip('.')} = {new}")
        return new

    def _sizes_in(self, owner: nn.Module) -> list[Size]:
        """The sizes of its tensors' axes, without those of kernels, and without the widths of attention heads."""
        found = []
        for module in owner.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                axes = min(2, tensor.ndim) if isinstance(module, nn.modules.conv._ConvNd) else tensor.ndim
                found += [size_along(tensor, axis, self._old_shapes) for axis in range(axes)]
        heads = {width for module in owner.modules() for width in self._attention.get(module, ())}
        others = [size for size in found if size not in heads]
        return others + [size for size in found if size in heads and all(size.old != other.old for other in others)]
