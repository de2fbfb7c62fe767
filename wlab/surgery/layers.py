"""Finds a model's layers, and the tensor slices that belong to each neuron."""

import copy
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wlab.errors import Refused

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Role = Literal["weight", "bias", "scale", "shift", "mean", "variance"]

CHANNEL_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
_NORMS = (*CHANNEL_NORMS, nn.LayerNorm, nn.RMSNorm)
_NORM_NAME = re.compile("(RMS|Layer|Group|Batch)Norm")
NORM_ROLES: dict[str, Role] = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "variance"}
NORM_DEFAULTS: dict[Role, float] = {"scale": 1.0, "shift": 0.0, "mean": 0.0, "variance": 1.0}
# The parameters of nn.MultiheadAttention that make queries, keys and values.
_QKV_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_PROJECTIONS = ("in_proj_weight", *_QKV_WEIGHTS, "in_proj_bias", "bias_k", "bias_v")


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor that has a slice for each neuron of a layer."""

    tensor: Tensor
    role: Role
    axis: int = 0
    gates: int = 1  # a neuron has a slice in each of this many blocks
    groups: int = 1  # above 1 only in a transposed convolution, where each group's neurons reuse the same indices
    linked: bool = False  # whether it multiplies the layer's inputs, unlike a bias or a hidden-to-hidden weight

    def _view(self, tensor: Tensor | None) -> Tensor:
        data = (self.tensor if tensor is None else tensor).data  # so that a live autograd graph sees no write
        if self.groups > 1:
            return torch.unflatten(data, 0, (self.groups, -1)).transpose(1, 2)
        if self.gates > 1:
            return torch.unflatten(data, self.axis, (self.gates, -1)).movedim(self.axis + 1, 0)
        return data.movedim(self.axis, 0)

    def rows(self, tensor: Tensor | None = None) -> Tensor:
        """The tensor with its neurons on axis 0, for reading. Pass `tensor` to get its gradient or state that way."""
        return self._view(tensor).flatten(0, 1) if self.groups > 1 else self._view(tensor)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one neuron's slice in `rows()`."""
        shape = self.tensor.shape
        if self.groups > 1:
            return shape[0] // self.groups, *shape[2:]
        others = (*shape[: self.axis], *shape[self.axis + 1 :])
        return (self.gates, *others) if self.gates > 1 else others

    @property
    def width(self) -> int:
        """How many values one neuron has."""
        return math.prod(self.row_shape)

    def read(self, neurons: Ints, *, gradients: bool = False) -> Tensor:
        """A copy of these neurons' rows, or of their gradients, on the CPU."""
        tensor = self.tensor.grad if gradients else self.tensor
        assert tensor is not None
        return self.take(index_on(tensor, neurons), tensor.to_dense()).cpu()

    def on_this_rank(self, *settings: NDArray[Any]) -> list[tuple["Part", list[NDArray[Any]]]]:
        """The parts that this process holds, each with its share of some arrays by neuron, or by neuron and input."""
        return [(self, list(settings))]

    def has_rows_in(self, state: Tensor) -> bool:
        """Whether `take` and `put` work on this optimizer state, which has a slice for each neuron."""
        return True

    def take(self, index: Tensor, tensor: Tensor | None = None) -> Tensor:
        return self.rows(tensor).index_select(0, index)

    def put(self, index: Tensor, rows: Tensor | float, tensor: Tensor | None = None) -> None:
        view = self._view(tensor)
        if self.groups > 1:
            view[index // view.shape[1], index % view.shape[1]] = rows
        elif isinstance(rows, Tensor):
            view.index_copy_(0, index, rows)
        else:
            view.index_fill_(0, index, rows)

    def spread(self, values: NDArray[Any]) -> Tensor:
        """Turn an array by neuron, or by neuron and input, into a tensor that broadcasts against `rows()`."""
        values = values[:, None] if self.gates > 1 else values
        rank = self.tensor.ndim + 1 if self.gates > 1 else self.tensor.ndim
        tensor = torch.from_numpy(values).reshape(values.shape + (1,) * (rank - values.ndim))
        return tensor.to(self.tensor.device, torch.bool if values.dtype == bool else self.tensor.dtype)


@dataclass(eq=False)
class Layer:
    id: int
    name: str
    module: Any
    # An attention module's neurons are its output features. Its query, key and value rows are a second Layer, of
    # kind "heads", which has the id `~id` and is not listed.
    kind: Literal["linear", "conv", "embedding", "attention", "heads", "recurrent"]
    axis: int = 0  # the weight's axis of neurons; its inputs lie along the other of the first two
    norm: Any = None  # the norm that directly follows
    norm_name: str | None = None
    norm_axis: int = 1  # the axis of the neurons in that norm's output
    rectified: bool = False  # whether it feeds ReLU-like functions and nothing else
    saturating_activation: str | None = None  # "tanh" or "sigmoid", if it feeds that function and nothing else

    def __str__(self) -> str:
        return f"layer {max(self.id, ~self.id)} ({self.name or self.type})"

    @property
    def type(self) -> str:
        return class_of(self.module).__name__

    @property
    def weight(self) -> Tensor:
        names = {"recurrent": ("weight_ih_l0", "weight_ih"), "heads": ("in_proj_weight", "q_proj_weight")}
        found = (getattr(self._owner, name, None) for name in names.get(self.kind, ("weight",)))
        return next(weight for weight in found if isinstance(weight, Tensor))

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
        """The number of input features or channels."""
        return self._size("input_size", "in_channels", "in_features", "num_embeddings", "embed_dim", "nx")

    def _size(self, *names: str) -> int:
        # Prefer attributes: reading a parametrised weight runs code: spectral_norm's even changes its state.
        sizes = vars(self.module)
        return next((int(sizes[name]) for name in names if name in sizes), 0) or self.weight.shape[1 - self.axis]

    @property
    def unsupported(self) -> str | None:
        """Why single neurons of this layer cannot be read or edited, or None if they can."""
        if getattr(self.module, "proj_size", 0):
            return "it is a recurrent layer with projections"
        if self.kind == "recurrent":
            names = getattr(self.module, "_flat_weights_names", ("weight_ih", "weight_hh"))
        elif self.kind == "heads":
            names = ("in_proj_weight",) if self.module._qkv_same_embed_dim else _QKV_WEIGHTS
        else:
            names = ("weight",)
        if any(self._owner._parameters.get(name) is None for name in names):
            return "its weight is computed by a parametrisation, such as weight_norm, spectral_norm or a pruning mask"
        return None

    def parts(self) -> list[Part]:
        """The layer's tensors: weights first, then biases, then those of the layer's own norm."""
        if self.unsupported:
            raise Refused(
                f"The neurons of {self} cannot be read or edited: {self.unsupported}.", code="unsupported_layer"
            )
        parts = self._own_parts(self.module)
        for name, role in NORM_ROLES.items():
            if isinstance(tensor := getattr(self.norm, name, None), Tensor):
                parts.append(Part(tensor, role))
        return parts

    def _own_parts(self, module: Any) -> list[Part]:
        if self.kind == "recurrent":
            named = list(module.named_parameters(recurse=False))
            gates = named[0][1].shape[0] // self.neurons
            roles: tuple[Role, Role] = ("weight", "bias")
            return [
                Part(p, role, 0, gates, linked=name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse"))
                for role in roles
                for name, p in named
                if name.startswith(role)
            ]
        if self.kind == "heads":
            return [
                Part(
                    p,
                    "bias" if "bias" in name else "weight",
                    axis=2 if p.ndim == 3 else 0,  # bias_k and bias_v have the shape (1, 1, width)
                    gates=3 if name.startswith("in_proj") else 1,
                    linked=name in ("in_proj_weight", "q_proj_weight"),
                )
                for name in _PROJECTIONS
                if (p := module._parameters.get(name)) is not None
            ]
        owner = module.out_proj if self.kind == "attention" else module
        bias = owner._parameters.get("bias")
        weight = Part(owner.weight, "weight", self.axis, groups=self.groups if self.axis else 1, linked=True)
        return [weight] if bias is None else [weight, Part(bias, "bias")]

    def weight_norms(self) -> Tensor:
        """The Euclidean norm of each neuron's weights, in float64 on the CPU."""
        ids = np.arange(self.neurons)
        rows = [part.read(ids).reshape(len(ids), part.width) for part in self.parts() if part.role == "weight"]
        norms: Tensor = torch.linalg.vector_norm(torch.cat(rows, dim=1), dim=1, dtype=torch.float64)
        return norms

    def _copy_on_cpu(self) -> Any:
        return copy.deepcopy(self.module).cpu()

    def fresh_parts(self) -> list[Part]:
        """New weights and biases from the layer's own initialiser, drawn from the global CPU RNG."""
        module = self._copy_on_cpu()
        owner = module.out_proj if self.kind == "attention" else module
        if hasattr(owner, "reset_parameters"):
            owner.reset_parameters()
        if isinstance(module, nn.MultiheadAttention):
            module._reset_parameters()
        elif not hasattr(owner, "reset_parameters"):  # Transformers' Conv1D initialises in its constructor
            nn.init.normal_(owner.weight, std=0.02)
            nn.init.zeros_(owner.bias)
        return self._own_parts(module)

    def links(self, neurons: Ints, inputs: Ints) -> Mask:
        """A mask over the weight's first two axes, neurons first: where these neurons read these inputs."""
        width = self.inputs // self.groups
        reads = np.zeros((self.groups, width), dtype=bool)
        reads[inputs // width, inputs % width] = True
        mask = np.zeros((self.neurons, width), dtype=bool)
        mask[neurons] = reads[neurons // (self.neurons // self.groups)]
        return mask

    def output_axis(self, output: Tensor) -> int:
        """The axis of neurons in the layer's output."""
        return output.ndim - 1 - (len(self.module.kernel_size) if self.kind == "conv" else 0)


def class_of(module: nn.Module) -> type[nn.Module]:
    """The module's class as it was built. `fully_shard` replaces that with a subclass of its own."""
    bases = type(module).__bases__
    is_fsdps = len(bases) == 2 and any(kind.__name__ == "FSDPModule" for kind in bases[0].__mro__)
    return bases[1] if is_fsdps else type(module)


def is_norm(module: nn.Module) -> bool:
    """Whether the module is one of torch's norms, or a custom one, recognised by its class name and 1-D weight."""
    weight = module._parameters.get("weight", module._buffers.get("weight"))
    custom = weight is not None and weight.ndim == 1 and _NORM_NAME.search(type(module).__name__)
    return isinstance(module, _NORMS) or bool(custom)


def norm_axis(norm: Any, values: Tensor) -> int:
    """The axis of a norm's input that the first axis of its weight usually runs along."""
    shape = getattr(norm, "normalized_shape", None)
    return 1 if isinstance(norm, CHANNEL_NORMS) else values.ndim - (len(shape) if isinstance(shape, tuple) else 1)


def plain_name(name: str) -> str:
    """A dotted name without the `_orig_mod` that torch.compile inserts."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


def tensors_by_every_name(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers by their plain names. A tied one is there under each."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {plain_name(name): tensor for name, tensor in named}


class ModelGroup(nn.ModuleDict):
    """The separate models of one run, such as a GAN's two, each under the script's name for it."""


def unwrap(model: nn.Module, *, checked: bool = True) -> nn.Module:
    """The model inside torch.compile, DataParallel and DistributedDataParallel."""
    if checked and any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise Refused(
            "The model is TorchScript, whose layers wlab cannot see. Serve it without torch.jit.",
            code="unsupported_layer",
        )
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := dict(model._modules.items()).get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def find_layers(model: nn.Module, left_out: Collection[int] = ()) -> list[Layer]:
    """`left_out` has the ids of modules that are no layers, because they belong to a copy of the weights."""
    layers: list[Layer] = []
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inside and id(module) not in left_out and (found := _classify(module)):
            layers.append(Layer(len(layers), name.replace("._orig_mod", ""), module, *found))
            inside.update(module.modules())
    return layers


def head_layers(layers: list[Layer]) -> list[Layer]:
    return [Layer(~layer.id, layer.name, layer.module, "heads") for layer in layers if layer.kind == "attention"]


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
    if class_of(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        return "linear", 1
    return None


def index_on(tensor: Tensor, ids: Ints) -> Tensor:
    return torch.as_tensor(ids, device=tensor.device)
