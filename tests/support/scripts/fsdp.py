"""A loop under FSDP2, or without ranks in one process. Any number of ranks trains on the same global batches.

Each tensor is cut unevenly on 2 or 3 ranks, or across a gate or a group, and one leaves a rank with an empty shard.
The arguments are switches: `mixed` for bfloat16, `hybrid` for two replicas, `attach`, and `ends` after an epoch.
"""

import itertools
import os
import sys
import zlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SHARDED, MIXED = "RANK" in os.environ, "mixed" in sys.argv
torch.set_num_threads(1)
spoilt = []  # a test puts something here to make this rank's gradient NaN


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(10, 2, batch_first=True), nn.LayerNorm(10)
        self.up, self.down = nn.Linear(10, 13), nn.Linear(13, 10)
        self.drop = nn.Dropout(0.1 * MIXED)

    def forward(self, x):
        x = self.norm(x + self.attention(x, x, x)[0])
        return x + self.drop(self.down(F.relu(self.up(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(11, 10), Block()
        self.spread, self.norm = nn.ConvTranspose1d(10, 4, 2, groups=2), nn.GroupNorm(1, 4)
        self.gru, self.narrow = nn.GRU(4, 5, batch_first=True), nn.Linear(5, 2)
        self.wide, self.head = nn.Linear(2, 10), nn.Linear(10, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        assert tokens.max() < 11  # which a meta tensor could not tell
        x = self.norm(self.spread(self.block(self.embed(tokens)).transpose(1, 2)))
        return self.head(self.wide(self.narrow(self.gru(x.transpose(1, 2))[0][:, -1]).tanh()))


def own(tensor):
    return getattr(tensor, "_local_tensor", tensor).detach()


def build():
    with torch.device("meta" if SHARDED else "cpu"):
        model = Net() if MIXED else Net().double()
    if SHARDED:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        shape = (2, RANKS // 2) if "hybrid" in sys.argv else (RANKS,)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if MIXED else MixedPrecisionPolicy()
        fully_shard(model.block.up, mesh=mesh, mp_policy=policy)
        fully_shard(model.block, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        model.to_empty(device="cpu")
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = 0.4 * torch.randn(parameter.shape, generator=generator)
        if SHARDED:
            pieces = [*values.chunk(mesh.size(-1)), values[:0]]
            values = pieces[mesh.get_coordinate()[-1]]
        own(parameter).copy_(values)
    named = dict(model.named_parameters())
    return SimpleNamespace(model=model, named=named, optimizer=torch.optim.AdamW(named.values(), 0.01, eps=1e-4))


def shards():
    """This rank's part of the weights and of the optimizer's moments."""
    found = dict(job.named)
    for name, parameter in job.named.items():
        state = job.optimizer.state.get(parameter, {})
        found |= {f"{name}/{key}": value for key, value in state.items() if value.ndim}
    return {name: own(tensor).numpy().copy() for name, tensor in found.items()}


if SHARDED:
    dist.init_process_group("gloo")
job = build()  # in a namespace, since the tests' witness would read a model's weights
tokens = torch.randint(11, (48, 4), generator=torch.Generator().manual_seed(0))
data = TensorDataset(tokens, tokens[:, -1])
loader = DataLoader(data, 12 // RANKS, sampler=DistributedSampler(data, RANKS, RANK, shuffle=False))
if "attach" in sys.argv:
    import wlab

    wlab.attach(job.model, job.optimizer, loader, port=0, strict=True)
for epoch in itertools.count():
    with torch.no_grad():  # the root keeps its gathered weights after this
        job.model(tokens[:2])
    for inputs, labels in loader:
        job.optimizer.zero_grad()
        F.cross_entropy(job.model(inputs), labels).backward()
        if spoilt:
            own(job.named["wide.bias"].grad)[0] = spoilt.pop()
        job.optimizer.step()
    if "ends" in sys.argv and epoch:
        break
torch.save((shards(), torch.get_rng_state()), f"end{RANK}.pt")
if SHARDED:
    dist.destroy_process_group()
