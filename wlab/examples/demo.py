"""The model file of `wlab demo`: a small conv net on handwritten digits, with faults planted for you to find.

The data is by E. Alpaydin and C. Kaynak; see digits.txt.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset


class DigitNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 24, 3, padding=1), nn.BatchNorm2d(24)
        self.conv3, self.norm3 = nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24)
        self.hidden = nn.Linear(24 * 2 * 2, 48)
        self.out = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:  # noise keeps the net from memorising the wrong labels, so their loss stays high
            x = x + 0.3 * torch.randn_like(x)
        x = F.relu(self.norm1(self.conv1(x)))
        x = F.max_pool2d(F.relu(self.norm2(self.conv2(x))), 2)
        x = F.max_pool2d(F.relu(self.norm3(self.conv3(x))), 2)
        x = F.relu(self.hidden(F.dropout(x.flatten(1), 0.3, self.training)))
        scores: Tensor = self.out(x)
        return scores


table = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.float32))
images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64].long()
held_out = torch.arange(len(labels)) % 5 == 4
train_labels = labels[~held_out]

# The first fault: 40 training labels are wrong.
chance = torch.Generator().manual_seed(0)
flipped = torch.randperm(len(train_labels), generator=chance)[:40]
train_labels[flipped] = (train_labels[flipped] + torch.randint(1, 10, (40,), generator=chance)) % 10

train_data = TensorDataset(images[~held_out], train_labels)
eval_data = TensorDataset(images[held_out], labels[held_out])

# The second: these neurons start so far below zero that their ReLU never passes a gradient back.
model = DigitNet()
with torch.no_grad():
    model.norm2.bias[[3, 11, 20]] = -30
    model.hidden.bias[[5, 9, 17, 26, 33, 41]] = -100

optimizer = torch.optim.Adam(model.parameters(), 1e-3)
