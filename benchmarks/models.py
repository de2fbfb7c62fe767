"""The benchmarks' model files: `models.py:cnn` and so on."""

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


class Images(Dataset):
    """An ordinary Dataset, fetched one sample at a time."""

    def __init__(self, size: int = 12_800) -> None:
        self.x, self.y = torch.rand(size, 1, 28, 28), torch.randint(10, (size,))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


def _parts(*layers: nn.Module) -> dict[str, object]:
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    return {"model": model, "optimizer": optimizer, "loss": nn.CrossEntropyLoss(), "train_data": Images()}


def cnn() -> dict[str, object]:
    return _parts(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def mlp() -> dict[str, object]:
    return _parts(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def mlp_tensors() -> dict[str, object]:
    images = Images()
    return mlp() | {"train_data": TensorDataset(images.x, images.y)}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(*_conv(inputs, outputs, 3, stride), nn.ReLU(True), *_conv(outputs, outputs, 3, 1))
        self.skip = nn.Sequential(*_conv(inputs, outputs, 1, stride)) if stride > 1 else nn.Sequential()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.skip(x)).relu_()


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet18() -> dict[str, object]:
    blocks = map(Block, (64, 64, 64, 128, 128, 256, 256, 512), (64, 64, 128, 128, 256, 256, 512, 512))
    stem = (*_conv(1, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    return _parts(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def transformer() -> dict[str, object]:
    """Reads an image's 28 rows as a sequence."""
    layers = (nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True) for _ in range(2))
    return _parts(nn.Flatten(1, 2), nn.Linear(28, 128), *layers, nn.Flatten(), nn.Linear(28 * 128, 10))


def huge() -> dict[str, object]:
    """100 million parameters."""
    return _parts(nn.Flatten(), nn.Linear(784, 4096), *(nn.Linear(4096, 4096) for _ in range(6)), nn.Linear(4096, 10))


def _samples(size: int) -> dict[str, object]:
    layers = nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 10)
    return {"model": nn.Sequential(*layers), "train_data": (torch.rand(size, 16), torch.randint(10, (size,)))}


def samples_1e5() -> dict[str, object]:
    return _samples(10**5)


def samples_1e6() -> dict[str, object]:
    return _samples(10**6)


def large() -> dict[str, object]:
    """A layer of 16,384 neurons, and a million samples."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16_384), nn.ReLU(), nn.Linear(16_384, 10))
    return {"model": model, "train_data": (torch.rand(10**6, 1, 8, 8), torch.randint(10, (10**6,)))}
