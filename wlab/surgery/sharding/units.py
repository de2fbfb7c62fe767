"""The modules that `fully_shard` was applied to, and the parameters that it swaps in and out of them."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from wlab.surgery.layers import class_of
from wlab.surgery.sharding.placeholders import Placeholders
from wlab.surgery.sharding.shards import is_sharded

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks")


def units_of(model: nn.Module) -> list[Any]:
    """Outer ones come first."""
    return [module for module in model.modules() if class_of(module) is not type(module)]


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that a forward pass has left. All ranks must do so, since gathering takes all."""
    for unit in units_of(model):
        unit.reshard()


class Units:
    def __init__(self, model: nn.Module) -> None:
        """Every rank must make one at the same point."""
        reshard(model)
        self._model = model
        self._places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and is_sharded(parameter)
        ]
        self.parameters: dict[int, Tensor] = {id(parameter): parameter for *_, parameter in self._places}
        self.replaced: dict[int, Tensor] = {}  # while there are placeholders: by the id of each, its parameter

    def sharded(self, tensor: Tensor) -> Tensor:
        """The sharded parameter for a gathered one. Any other tensor is returned as it is."""
        if self.replaced or id(tensor) in self.parameters:
            return tensor
        return next((own for module, name, own in self._places if module._parameters[name] is tensor), tensor)

    @contextmanager
    def without_fsdp(self) -> Iterator[None]:
        """Within the block, the modules have their sharded parameters and none of FSDP's hooks."""
        with ExitStack() as undo:
            for module, name, parameter in self._places:
                _set(undo, module._parameters, name, parameter)
            for module in self._model.modules():
                for kind in _HOOKS:
                    hooks = vars(module)[kind]
                    if any(map(_is_fsdps, hooks.values())):
                        _set(undo, vars(module), kind, OrderedDict(h for h in hooks.items() if not _is_fsdps(h[1])))
            yield

    @contextmanager
    def with_placeholders(self) -> Iterator[None]:
        """Within the block, one rank can run the model alone. The shapes are right, and the values mean nothing."""
        if self.replaced:
            yield
            return
        placeholders = Placeholders(max(parameter.numel() for parameter in self.parameters.values()))
        with self.without_fsdp(), ExitStack() as undo:
            dtypes: dict[Any, Any] = {}
            for unit in units_of(self._model):
                state = unit._get_fsdp_state()
                policy = state._mp_policy
                dtypes |= dict.fromkeys(unit.modules(), policy.param_dtype)
                inputs = partial(_cast, state._device, policy.param_dtype if policy.cast_forward_inputs else None)
                outputs = partial(_cast, None, policy.output_dtype)
                undo.enter_context(unit.register_forward_pre_hook(inputs, prepend=True, with_kwargs=True))
                undo.enter_context(unit.register_forward_hook(lambda unit, _, out, cast=outputs: cast(unit, out)[0]))
            made: dict[int, Tensor] = {}
            for module, name, parameter in self._places:
                if id(parameter) not in made:
                    made[id(parameter)] = placeholders.like(parameter, dtypes.get(module))
                _set(undo, module._parameters, name, made[id(parameter)])
            _set(undo, vars(self), "replaced", {id(tensor): self.parameters[key] for key, tensor in made.items()})
            with placeholders:
                yield


def _set(undo: ExitStack, items: dict[str, Any], key: str, value: object) -> None:
    undo.callback(items.__setitem__, key, items[key])
    items[key] = value


def _is_fsdps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _cast(device: torch.device | None, dtype: torch.dtype | None, unit: nn.Module, *values: Any) -> Any:
    """What FSDP's hooks do to a unit's inputs and outputs."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(device or tensor.device, dtype if dtype and tensor.is_floating_point() else tensor.dtype)

    return tree_map_only(Tensor, cast, values)
