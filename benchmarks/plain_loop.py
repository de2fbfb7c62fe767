"""A training script as users write it, for one of the models of models.py: `python plain_loop.py cnn`."""

import sys

import models
from torch.utils.data import DataLoader

parts = getattr(models, sys.argv[1])()
model, optimizer, loss = parts["model"], parts["optimizer"], parts["loss"]
loader = DataLoader(parts["train_data"], 64, shuffle=True)
while True:
    for x, y in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
