"""Judges an edited model against the original, in float64, with no help from the tool that made the edit.

On fresh float32 weights a wrong edit goes unseen, so every value is random. That also makes each value unique, which
is how the oracle finds what was removed.
"""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

TOLERANCE = 1e-10  # relative to the largest output


def randomise(model, seed=0):
    """Convert the model to float64, and give every parameter and buffer random values."""
    model = model.double()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if name.endswith("running_var") or (name.endswith("weight") and tensor.ndim == 1):
                tensor.uniform_(0.7, 1.3, generator=generator)
            else:
                fan = tensor.numel() // len(tensor) if tensor.ndim > 1 and "weight" in name else 10
                tensor.normal_(0, fan**-0.5, generator=generator)
    return model


def tensors(output):
    output = getattr(output, "logits", output) if isinstance(output, dict) else output
    return [t for t in tree_leaves(output) if isinstance(t, torch.Tensor)]


def outputs(model, x):
    """All outputs as one flat tensor, in eval mode. Auxiliary heads are included."""
    found = tensors(model.eval()(x))
    if getattr(model, "aux_logits", False):
        model.training = True  # the auxiliary heads, with dropout and batch statistics still off
        found = tensors(model(x))
    return torch.cat([t.detach().flatten() for t in found])


def survivors(old, new):
    """For each axis of `old`, a mask of the indices that `new` still has."""
    (anchor,) = (old == new.flatten()[0]).nonzero().tolist()
    masks = []
    for axis in range(old.ndim):
        line = old[(*anchor[:axis], slice(None), *anchor[axis + 1 :])]
        masks.append(torch.isin(line, new[(*[0] * axis, slice(None), *[0] * (old.ndim - axis - 1))]))
    return masks


def without_statistics(norm):
    """A norm over the edited axis would make every output depend on the width. Keep its scale and shift alone."""

    def forward(x):
        on_channels = isinstance(norm, nn.GroupNorm) or type(norm).__name__ == "LayerNorm2d"
        shape = (-1, *[1] * (x.ndim - 2)) if on_channels else (-1,)
        bias = getattr(norm, "bias", None)
        return 0.3 * x * norm.weight.view(shape) + (0 if bias is None else bias.view(shape))

    norm.forward = forward


def shallow_copy(model):
    """A copy of the model whose Parameter objects are new, but share the original's memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data) for p in model.parameters()})


def error(original, edited, x, operation):
    """How far the edited model is from what it should compute, relative to the largest output."""
    original, edited = shallow_copy(original), shallow_copy(edited)
    for old, new in zip(original.modules(), edited.modules()):
        spans = isinstance(old, nn.LayerNorm | nn.GroupNorm) or type(old).__name__.endswith("RMSNorm")
        if spans and old.weight.shape != new.weight.shape:
            without_statistics(old)
            without_statistics(new)
    if operation == "remove":
        for (_, old), (_, new) in zip(original.named_parameters(), edited.named_parameters()):
            if old.shape != new.shape:
                old.data = old.data.clone()
                for axis, kept in enumerate(survivors(old.detach(), new.detach())):
                    old.detach().movedim(axis, 0)[~kept] = 0
    expected, found = outputs(original, x), outputs(edited, x)
    return float((expected - found).abs().max() / expected.abs().max())


def trains(model, x):
    """Run a training pass, and an evaluation on torch's fused paths. Raises if either fails."""
    model = shallow_copy(model).train()
    loss = sum(t.square().mean() for t in tensors(model(x)))
    torch.autograd.grad(loss, [p for p in model.parameters() if p.ndim == 1], allow_unused=True)
    with torch.no_grad():
        model.eval()(x)
