"""The model as a function of its input tensors, without the labels."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple

from torch import Tensor, nn

from wlab.errors import Refused
from wlab.surgery.isolation import preserve_state
from wlab.surgery.network import Network
from wlab.surgery.tracing.tracer import tensors_in

_LABELS = ("labels", "label", "targets", "target", "y", "num_items_in_batch")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def example_call(network: Network) -> Call:
    """The arguments that training gives the model. The labels are left out if it can run without them."""
    model = network.model
    calls: list[Call] = []
    hook = model.register_forward_pre_hook(lambda _, *given: calls.append(Call(*given)), with_kwargs=True, prepend=True)
    with hook, preserve_state(model, network.device):
        network.forward()
    if not calls:
        raise Refused(
            "Training never calls the model as a whole, so its inputs are unknown. Export a .pt or .safetensors file.",
            code="export_failed",
        )
    args, kwargs = calls[0]
    parameters = _positional_parameters(model)
    last = parameters[len(args) - 1] if 1 < len(args) <= len(parameters) else None
    if last and last.name in _LABELS and last.default is not last.empty:
        args = args[:-1]
    kwargs = {name: value for name, value in kwargs.items() if name not in _LABELS}
    try:
        with preserve_state(model, network.device):
            model(*args, **kwargs)
    except Exception:  # it needs its labels, as a decoder does that makes its inputs from them
        return calls[0]
    return Call(args, kwargs)


class Inference(nn.Module):
    """It takes only the arguments that hold tensors, and gives tensors in plain containers."""

    def __init__(self, network: Network, example: Call) -> None:
        super().__init__()
        model = network.model
        args, kwargs = example
        named = {name: value for name, value in kwargs.items() if tensors_in(value)}
        places = [i for i, value in enumerate(args) if tensors_in(value)]
        lone = list(named) if len(named) == 1 and not places else []  # taken by position, like any single input

        def call(*given: Any, **by_name: Any) -> Any:
            positional = dict(enumerate(args)) | dict(zip(places, given))
            return _portable(model(*positional.values(), **kwargs | dict(zip(lone, given)) | by_name))

        self.args = (*(args[i] for i in places), *(named[name] for name in lone))
        self.kwargs = {} if lone else named
        self.inputs = {f"input_{i}": value for i, value in enumerate(self.args)} | self.kwargs
        known = [parameter.name for parameter in _positional_parameters(model)]
        self.names = [known[i] if i < len(known) else f"input_{i}" for i in places] + list(named)  # the model's own
        adopt(self, model, call, list(self.inputs))


def adopt(wrapper: nn.Module, model: nn.Module, forward: Callable[..., Any], arguments: list[str]) -> None:
    """Give an empty module the model's weights and submodules, and another forward pass."""
    # torch.export reads the signature, and cannot match dynamic sizes to *args and **kwargs.
    vars(forward)["__signature__"] = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in arguments])
    wrapper.forward = forward
    wrapper.training = False
    wrapper._parameters, wrapper._buffers, wrapper._modules = model._parameters, model._buffers, model._modules
    wrapper._non_persistent_buffers_set = model._non_persistent_buffers_set


def _positional_parameters(model: nn.Module) -> list[Parameter]:
    try:
        parameters = signature(model.forward).parameters.values()
    except ValueError:  # a builtin
        return []
    return [p for p in parameters if p.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)]


def _portable(value: Any) -> Any:
    """Keep only the tensors, in plain containers, so that the file loads without the model's library."""
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: kept for key, item in value.items() if (kept := _portable(item)) is not None}
    if isinstance(value, tuple | list):
        items = [_portable(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value if isinstance(value, Tensor) else None
