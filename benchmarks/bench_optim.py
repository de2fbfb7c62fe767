"""The step of each optimizer in wlab.optim, against torch's multi-tensor Adam on the same parameters."""

import torch
from models import cnn
from pairs import compare
from torch import nn

from wlab import optim

PENALTIES = {"l1": 1e-3, "l2": 1e-3}
# With the costly options on.
SETTINGS = {
    optim.SGD: {},
    optim.Momentum: {"use_nesterov": True},
    optim.Adagrad: {},
    optim.BoundedAdagrad: {"max_var_update": 0.1, "max_accumulator": 10.0},
    optim.ProximalAdagrad: PENALTIES,
    optim.AdagradMomentum: {"momentum": 0.9, "use_nesterov": True, "beta2": 0.99},
    optim.Ftrl: PENALTIES | {"keep_weights": True},
    optim.Adam: {"bias_correction": True},
    optim.RMSProp: {"momentum": 0.9},
    optim.CenteredRMSProp: {"momentum": 0.9},
    optim.Adadelta: {},
    optim.OnlineYogi: PENALTIES | {"keep_weights": True},
    optim.ProximalYogi: PENALTIES,
    optim.FrequencyEstimator: {},
    optim.Assign: {},
}


def parameters(model: nn.Module, *, tables: bool) -> list[nn.Parameter]:
    copies = [nn.Parameter((p.detach().reshape(-1, 1) if tables else p.detach()).clone()) for p in model.parameters()]
    for copy in copies:
        copy.grad = torch.randn_like(copy) / 100
    return copies


def main() -> None:
    transformer = nn.Sequential(nn.Embedding(8000, 256), *(nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(4)))
    for name, model, pairs in (("CNN", cnn()["model"], 300), ("Transformer", transformer, 30)):
        for kind, settings in SETTINGS.items():
            tables = kind is optim.FrequencyEstimator
            ours = kind(parameters(model, tables=tables), **settings)
            adam = torch.optim.Adam(parameters(model, tables=tables), foreach=True)
            compare(f"{name}, {kind.__name__}", ours.step, adam.step, pairs)


if __name__ == "__main__":
    main()
