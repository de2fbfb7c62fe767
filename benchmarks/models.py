"""The benchmarks' model files: `models.py:cnn`, `models.py:mlp` and `models.py:large`."""

import torch
from torch import nn
from torch.utils.data import Dataset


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
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def mlp() -> dict[str, object]:
    return _parts(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def large() -> dict[str, object]:
    """A layer of 16,384 neurons, and a million samples."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16_384), nn.ReLU(), nn.Linear(16_384, 10))
    return {"model": model, "train_data": (torch.rand(10**6, 1, 8, 8), torch.randint(10, (10**6,)))}
