"""A conv net for Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), read from a folder of IDX files.

    wlab serve fashion_mnist.py --data FOLDER --steps 2000

Without --data, it reads the folder of Debian's package dataset-fashion-mnist.
"""

import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(split: str) -> TensorDataset:
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress((FOLDER / name).read_bytes())), dtype=torch.uint8, offset=header)
        for name, header in ((f"{split}-images-idx3-ubyte.gz", 16), (f"{split}-labels-idx1-ubyte.gz", 8))
    )
    return TensorDataset(images.reshape(-1, 1, 28, 28) / 255, labels.long())


if FOLDER.is_dir():
    train_data, eval_data = read("train"), read("t10k")
class_names = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]

model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1500, gamma=0.3)
batch_size = 64
