"""DistributedDataParallel and FSDP1, around a model that wlab edits."""

from typing import Any

from torch import nn


def is_under_fsdp1(model: nn.Module) -> bool:
    names = (kind.__name__ for module in model.modules() for kind in type(module).__mro__)
    return "FullyShardedDataParallel" in names


def rebuild(wrappers: list[Any]) -> None:
    """Give each new buckets and hooks after a change of shape. All ranks must do so at the same step."""
    for ddp in wrappers:
        _rebuild(ddp)


def _rebuild(ddp: Any) -> None:
    ddp._remove_autograd_hooks()
    parameters, sparse = (getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer)()
    for parameter in parameters:
        parameter.grad = None
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
