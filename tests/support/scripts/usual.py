"""A training script in the usual style. A sample's first pixel tells its id."""

import argparse
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import StepLR


class Shapes(torch.utils.data.Dataset):
    def __init__(self, size):
        self.images = torch.rand(size, 1, 6, 6)
        self.labels = self.images.flatten(1)[:, 6:18].reshape(-1, 3, 4).sum(2).argmax(1)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] + 0.01 * (torch.randn(1, 6, 6) + np.random.randn() + random.random())
        image[0, 0, 0] = index / 128
        return image, int(self.labels[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6)
        self.dropout = nn.Dropout(0.2)
        self.fc1, self.fc2 = nn.Linear(24, 12), nn.Linear(12, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)
        x = self.dropout(F.relu(self.fc1(torch.flatten(x, 1))))
        return F.log_softmax(self.fc2(x), dim=1)


def train(model, device, loader, optimizer, log):
    model.train()
    for data, target in loader:
        data, target = data.to(device), target.to(device)
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        print(*(data[:, 0, 0, 0] * 128).round().long().tolist(), file=log, flush=True)
        optimizer.step()


def test(model, loader):
    model.eval()
    total, correct = 0, 0
    with torch.no_grad():
        for data, target in loader:
            output = model(data)
            total += F.nll_loss(output, target, reduction="sum").item()
            correct += output.argmax(1).eq(target).sum().item()
    print("test", total / len(loader.dataset), 100 * correct / len(loader.dataset))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--port", help="an option of the same name as one of its host's")
    args = parser.parse_args()
    torch.manual_seed(1)
    train_loader = torch.utils.data.DataLoader(Shapes(100), batch_size=16, shuffle=True, num_workers=2)
    test_loader = torch.utils.data.DataLoader(Shapes(30), batch_size=8, num_workers=1)
    model = Net()
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)
    with open("ids.txt", "w") as log:
        for _ in range(args.epochs):
            train(model, torch.device("cpu"), train_loader, optimizer, log)
            test(model, test_loader)
            scheduler.step()
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
