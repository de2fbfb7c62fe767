"""What a layer is, and where the values of its neurons lie."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab.errors import Refused

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Role = Literal["weight", "bias", "scale", "shift", "mean", "variance"]

CHANNEL_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
NORMS = (*CHANNEL_NORMS, nn.LayerNorm, nn.RMSNorm)
NORM_ROLES: dict[str, Role] = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "variance"}
NORM_DEFAULTS: dict[Role, float] = {"scale": 1.0, "shift": 0.0, "mean": 0.0, "variance": 1.0}


class Part(NamedTuple):
    """A tensor that has a slice for each neuron of a layer."""

    tensor: Tensor
    role: Role
    axis: int = 0
    gates: int = 1

    def rows(self, tensor: Tensor | None = None) -> Tensor:
        """A view, neurons first, of this tensor or of one shaped like it: its gradient, or optimizer state."""
        data = (self.tensor if tensor is None else tensor).detach()
        if self.gates > 1:
            return torch.unflatten(data, self.axis, (self.gates, -1)).movedim(self.axis + 1, 0)
        return data.movedim(self.axis, 0)


@dataclass(eq=False)
class Layer:
    id: int
    name: str
    module: Any
    kind: Literal["linear", "conv", "embedding", "attention", "recurrent"]
    axis: int = 0  # the weight's axis of neurons; its inputs lie along the other of the first two
    norm: Any = None  # the norm that directly follows
    norm_name: str | None = None
    rectified: bool = False  # whether it feeds ReLU-like functions and nothing else

    def __str__(self) -> str:
        return f"layer {self.id} ({self.name or self.type})"

    @property
    def type(self) -> str:
        return type(self.module).__name__

    @property
    def weight(self) -> Tensor:
        first = "weight_ih_l0" if isinstance(self.module, nn.RNNBase) else "weight_ih"
        weight: Tensor = getattr(self._owner, first if self.kind == "recurrent" else "weight")
        return weight

    @property
    def _owner(self) -> Any:
        return self.module.out_proj if self.kind == "attention" else self.module

    @property
    def groups(self) -> int:
        return int(self.module.groups) if self.kind == "conv" else 1

    @property
    def neurons(self) -> int:
        return self._size("hidden_size", "out_channels", "out_features", "embedding_dim", "embed_dim", "nf")

    @property
    def inputs(self) -> int:
        """Input features or channels."""
        return self._size("input_size", "in_channels", "in_features", "num_embeddings", "embed_dim", "nx")

    def _size(self, *names: str) -> int:
        # Attributes, because reading a parametrised weight runs code: spectral_norm's even changes its state.
        sizes = vars(self.module)
        return next((int(sizes[name]) for name in names if name in sizes), 0) or self.weight.shape[1 - self.axis]

    @property
    def unsupported(self) -> str | None:
        """Why single neurons of this layer cannot be read or edited."""
        if self.kind == "conv" and self.axis == 1 and self.groups > 1:
            return "it is a grouped transposed convolution"
        if self.kind == "recurrent":
            return "it is a recurrent layer with projections" if getattr(self.module, "proj_size", 0) else None
        if self._owner._parameters.get("weight") is None:
            return "its weight is computed by a parametrisation, such as weight_norm, spectral_norm or a pruning mask"
        return None

    def parts(self) -> list[Part]:
        """The weights first, then biases, then the tensors of the layer's own norm."""
        if self.unsupported:
            raise Refused(f"The neurons of {self} cannot be read or edited: {self.unsupported}.")
        parts = self._own_parts(self.module)
        for name, role in NORM_ROLES.items():
            if (tensor := getattr(self.norm, name, None)) is not None:
                parts.append(Part(tensor, role))
        return parts

    def _own_parts(self, module: Any) -> list[Part]:
        if self.kind == "recurrent":
            named = list(module.named_parameters(recurse=False))
            gates = named[0][1].shape[0] // self.neurons
            roles: tuple[Role, Role] = ("weight", "bias")
            return [Part(p, role, 0, gates) for role in roles for name, p in named if name.startswith(role)]
        owner = module.out_proj if self.kind == "attention" else module
        bias = owner._parameters.get("bias")
        return [Part(owner.weight, "weight", self.axis)] + ([] if bias is None else [Part(bias, "bias")])

    def fresh_parts(self) -> list[Part]:
        """New weights and biases from the layer's own initialiser, drawn from the CPU's current random stream."""
        module = copy.deepcopy(self.module).cpu()
        owner = module.out_proj if self.kind == "attention" else module
        if hasattr(owner, "reset_parameters"):
            owner.reset_parameters()
        else:  # Transformers' Conv1D initialises in its constructor
            nn.init.normal_(owner.weight, std=0.02)
            nn.init.zeros_(owner.bias)
        return self._own_parts(module)

    def links(self, neurons: Ints, inputs: Ints) -> Mask:
        """A mask over the weight's first two axes, neurons first: where these neurons read these inputs."""
        if self.kind == "recurrent":
            raise Refused(f"Single inputs of {self} cannot be edited: it is recurrent. Edit whole neurons.")
        width = self.inputs // self.groups
        reads = np.zeros((self.groups, width), dtype=bool)
        reads[inputs // width, inputs % width] = True
        mask = np.zeros((self.neurons, width), dtype=bool)
        mask[neurons] = reads[neurons // (self.neurons // self.groups)]
        return mask

    def output_axis(self, output: Tensor) -> int:
        """The axis of neurons in the layer's output."""
        return output.ndim - 1 - (len(self.module.kernel_size) if self.kind == "conv" else 0)


def norm_axis(norm: Any, values: Tensor) -> int:
    """The axis of a norm's input that the first axis of its weight runs along."""
    return 1 if isinstance(norm, CHANNEL_NORMS) else values.ndim - len(norm.normalized_shape)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel and DistributedDataParallel."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise Refused("The model is TorchScript, whose layers wlab cannot see. Serve it without torch.jit.")
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def find_layers(model: nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inside and (found := _classify(module)):
            layers.append(Layer(len(layers), name.replace("._orig_mod", ""), module, *found))
            inside.update(module.modules())
    return layers


def _classify(module: nn.Module) -> tuple[Any, int] | None:
    if isinstance(module, nn.Linear):
        return "linear", 0
    if isinstance(module, nn.modules.conv._ConvNd):
        return "conv", int(module.transposed)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding", 1
    if isinstance(module, nn.MultiheadAttention):
        return "attention", 0
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent", 0
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        return "linear", 1
    return None


def index_on(tensor: Tensor, ids: Ints) -> Tensor:
    return torch.as_tensor(ids, device=tensor.device)


def spread(values: NDArray[Any], rows: Tensor) -> Tensor:
    """An array over the leading axes of `rows`, as a tensor that broadcasts against it."""
    tensor = torch.from_numpy(values).reshape(values.shape + (1,) * (rows.ndim - values.ndim))
    return tensor.to(rows.device, torch.bool if values.dtype == bool else rows.dtype)
