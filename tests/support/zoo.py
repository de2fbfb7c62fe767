"""Small models that between them use every coupling the tracer knows, and some that it must refuse."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from wlab.surgery.network import Network
from wlab.surgery.reshaping import plan
from wlab.surgery.reshaping.reshape import reshape
from wlab.surgery.rollback.transaction import Transaction


class Custom(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.run(self, x)


def conv(a, b, **options):
    return nn.Conv2d(a, b, 3, padding=1, **options)


def head(channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3)]


def mlp(middle):
    """Two layers, with `middle` between them."""
    return Custom(lambda m, x: m.b(middle(m.a(x.flatten(1)))), a=nn.Linear(72, 6), b=nn.Linear(6, 3))


def residual(m, x):
    x = F.relu(m.stem_norm(m.stem(x)))
    y = m.norm(m.second(F.relu(m.first(x), inplace=True)))
    y += x
    return m.out(F.relu(y).mean((2, 3)))


def dense(m, x):
    x = torch.cat([x, m.a(x).relu()], 1)
    x = torch.cat([m.b(m.norm(x)).relu(), x], 1)
    return m.out(F.max_pool2d(x, 2).view(x.size(0), -1))


def excite(m, x):
    x = m.conv(x)
    return m.out((x * m.up(m.down(x.mean((2, 3))).relu()).sigmoid()[:, :, None, None]).amax((2, 3)))


EDITABLE = {
    "mlp": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)
    ),
    "mlp_norm": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 8), nn.BatchNorm1d(8), nn.PReLU(8), nn.Linear(8, 3), nn.LogSoftmax(1)
    ),
    "cnn": lambda: nn.Sequential(
        conv(2, 6),
        nn.BatchNorm2d(6),
        nn.ReLU(True),
        nn.Dropout2d(0.1),
        nn.MaxPool2d(2),
        conv(6, 5, padding_mode="reflect"),
        nn.BatchNorm2d(5),
        nn.SiLU(True),
        nn.Flatten(),
        nn.Linear(45, 7),
        nn.GELU(),
        nn.Linear(7, 3),
    ),
    "channels_last": lambda: nn.Sequential(conv(2, 6), nn.ReLU6(), conv(6, 5), *head(5)).to(
        memory_format=torch.channels_last
    ),
    "flatten_last": lambda: Custom(
        lambda m, x: m.out(m.a(x).relu().permute(0, 2, 3, 1).flatten(1)), a=conv(2, 5), out=nn.Linear(180, 3)
    ),
    "instance_norm": lambda: nn.Sequential(
        conv(2, 6),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.LeakyReLU(),
        conv(6, 5),
        nn.InstanceNorm2d(5),
        nn.ELU(),
        *head(5),
    ),
    "conv1d": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(102, 3)
    ),
    "residual": lambda: Custom(
        residual,
        stem=conv(2, 6),
        stem_norm=nn.BatchNorm2d(6),
        first=conv(6, 5),
        second=conv(5, 6, bias=False),
        norm=nn.BatchNorm2d(6),
        out=nn.Linear(6, 3),
    ),
    "concat": lambda: Custom(dense, a=conv(2, 5), norm=nn.BatchNorm2d(7), b=conv(7, 4), out=nn.Linear(99, 3)),
    "depthwise": lambda: nn.Sequential(conv(2, 6), conv(6, 6, groups=6), nn.Hardswish(), conv(6, 5), *head(5)),
    "grouped": lambda: nn.Sequential(conv(2, 8), nn.ReLU(), conv(8, 12, groups=2), nn.ReLU(), *head(12)),
    "transposed": lambda: nn.Sequential(
        conv(2, 6), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(6, 5, 2), nn.ReLU(), *head(5)
    ),
    "excite": lambda: Custom(excite, conv=conv(2, 6), down=nn.Linear(6, 4), up=nn.Linear(4, 6), out=nn.Linear(6, 3)),
    "sequence": lambda: Custom(
        lambda m, x: m.b(m.a(x.flatten(1, 2)).relu()[:, -1, :]), a=nn.Linear(6, 7), b=nn.Linear(7, 3)
    ),
    "called_twice": lambda: Custom(
        lambda m, x: m.c(m.b(m.b(m.a(x.flatten(1))).tanh())), a=nn.Linear(72, 6), b=nn.Linear(6, 6), c=nn.Linear(6, 3)
    ),
}

# A norm over the edited axis: sorting is exact, while removing and growing change the other neurons' outputs.
NORMALISED = {
    "layer_norm": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3)),
    "plain_layer_norm": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 8), nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 3)
    ),
    "rms_norm": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.RMSNorm(8), nn.Linear(8, 3)),
    "group_norm": lambda: nn.Sequential(conv(2, 8), nn.GroupNorm(2, 8), nn.ReLU(), *head(8)),
}

# What stands between two layers, and the op that the refusal must name, if it can be known.
OBSTACLES = {
    "roll": (lambda h: h.roll(1, 1), "roll"),
    "cumsum": (lambda h: h.cumsum(1), "cumsum"),
    "position": (lambda h: h[:, [5, 4, 3, 2, 1, 0]], "index"),
    "unflatten": (lambda h: h.view(len(h), 1, 6).softmax(2).flatten(1).flip(1), "flip"),
    "constant": (lambda h: h * torch.arange(6), "mul"),
    "numpy": (lambda h: torch.from_numpy(h.detach().numpy().cumsum(1)), None),
}


def randomised(build, seed=0):
    """In float64 with every value random: on fresh float32 weights a wrong edit goes unseen."""
    torch.manual_seed(seed)
    model = build().double()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "running_var" in name:
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.normal_(0.05, 0.4)
    return model, torch.randn(4, 2, 6, 6, dtype=torch.float64)


def network_of(model, x, optimizer=None):
    return Network(model, optimizer or torch.optim.Adam(model.parameters(), 0.01), lambda: model(x[:2]))


def train(network, x, steps):
    for _ in range(steps):
        network.optimizer.zero_grad()
        network.before_update()
        loss = (network.model(x) - 1).square().mean()
        loss.backward()
        network.optimizer.step()
        network.after_update()
    return loss


def outputs(model, x):
    model.eval()
    try:
        return model(x).detach()
    finally:
        model.train()


def apply(network, edit):
    with Transaction() as tx:
        return reshape(network, tx, edit, seed=1)


def remove(network, layer, ids):
    return apply(network, plan.removal(network, [(network.layer(layer), np.array(ids))]))


def grow(network, layer, count):
    return apply(network, plan.growth(network, network.layer(layer), count))


def shuffle(network, layer):
    layer = network.layer(layer)
    order = plan.descending_order(network, layer, np.random.default_rng(0).random(layer.neurons))
    if list(order) == sorted(order):
        order = plan.descending_order(network, layer, np.arange(layer.neurons, dtype=float))
    assert list(order) != sorted(order)
    return apply(network, plan.permutation(network, layer, order))


def everything(network):
    """The bytes of the model, its optimizer state and the RNG state, to show that a refusal changed nothing."""
    state = network.state_dict()
    optimizer_state = [t for own in state["optimizer"]["state"].values() for t in own.values()]
    tensors = [*state["tensors"].values(), *optimizer_state, torch.get_rng_state()]
    return [(t.shape, t.detach().numpy().tobytes()) for t in tensors], state["sizes"]
