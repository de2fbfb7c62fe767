"""A loop under DistributedDataParallel, or with an argument under FSDP. Each rank notes its ids and its weights."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.rand(96, 8)
x[:, 0] = torch.arange(96) / 128
data = TensorDataset(x, x[:, 1:4].argmax(1))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)
model = nn.Sequential(nn.Linear(8, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 6), nn.ReLU(), nn.Linear(6, 3))
if sharded := sys.argv[1:]:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
with open(f"rank{dist.get_rank()}.txt", "w") as log:
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            Path(f"loss{dist.get_rank()}.txt").write_text(repr(loss.item()))
            optimizer.step()
            weights = 0 if sharded else hash(tuple(torch.cat([p.flatten() for p in model.parameters()]).tolist()))
            print(weights, *(inputs[:, 0] * 128).round().long().tolist(), file=log, flush=True)
