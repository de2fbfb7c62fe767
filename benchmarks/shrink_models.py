"""Three small models for Fashion-MNIST, and a model file for each once it is trained."""

import os

import torch
from torch import nn

from wlab.examples.fashion_mnist import read

FINE_TUNING_RATE = 3e-4


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, path: nn.Module, skip: nn.Module | None = None) -> None:
        super().__init__()
        self.path, self.skip = path, skip or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path(x) + self.skip(x)


def classifier(*layers: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def residual_cnn() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        path = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        return nn.Sequential(Residual(path, conv(inputs, outputs, 1, stride) if stride > 1 else None), nn.ReLU())

    return classifier(conv(1, 32, 3, 2), nn.ReLU(), block(32, 32, 1), block(32, 64, 2), block(64, 96, 2), width=96)


def depthwise_cnn() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        wide = 4 * inputs
        depthwise = conv(wide, wide, 3, stride, groups=wide)
        path = nn.Sequential(conv(inputs, wide, 1), nn.ReLU(), depthwise, nn.ReLU(), conv(wide, outputs, 1))
        return path if stride > 1 else Residual(path)

    blocks = block(16, 32, 2), block(32, 32, 1), block(32, 64, 2), block(64, 64, 1)
    return classifier(conv(1, 16, 3, 2), nn.ReLU(), *blocks, conv(64, 128, 1), nn.ReLU(), width=128)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q @ k.transpose(2, 3) * self.head_dim**-0.5).softmax(3)
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """On 16 patches of 7x7 pixels."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.02 * torch.randn(1, 16, width))
        paths = []
        for _ in range(depth):
            paths += [[Attention(width, 8)], [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]]
        self.blocks = nn.Sequential(*(Residual(nn.Sequential(nn.LayerNorm(width), *path)) for path in paths))
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.out(self.norm(self.blocks(tokens)).mean(1))


MODELS = {"residual": residual_cnn, "depthwise": depthwise_cnn, "transformer": Transformer}


def trained() -> dict[str, object]:
    """The model file of the benchmark, which names a model and its weights in the environment."""
    model = MODELS[os.environ["SHRINK_MODEL"]]()
    model.load_state_dict(torch.load(os.environ["SHRINK_WEIGHTS"]))
    optimizer = torch.optim.Adam(model.parameters(), FINE_TUNING_RATE)
    return {"model": model, "optimizer": optimizer, "train_data": read("train"), "eval_data": read("t10k")}
