"""Random sequences of every operation, on randomly composed models."""

import random

import numpy as np
import pytest
import torch
from harness import UNEXPECTED
from sampling import seeds

from wlab import Refused
from wlab.surgery.layers import index_on

BLOCKS = """
from architectures import Grouped, OwnRMSNorm, Packed, Square, shuffled
from zoo import Custom, conv

def on_images(n):
    '''Blocks from n channels to n.'''
    wide = 4 * chance.randint(1, 3)
    return [
        lambda: nn.Sequential(conv(n, wide), nn.BatchNorm2d(wide), nn.ReLU(True), nn.Dropout2d(0.1), conv(wide, n)),
        lambda: Custom(lambda m, x: (x + m.norm(m.a(x))).relu(), a=conv(n, n), norm=nn.BatchNorm2d(n)),
        lambda: Custom(lambda m, x: m.b(torch.cat([x, m.a(x).relu()], 1)), a=conv(n, wide), b=conv(n + wide, n)),
        lambda: nn.Sequential(conv(n, wide), conv(wide, wide, groups=wide), nn.PReLU(wide), conv(wide, n)),
        lambda: nn.Sequential(conv(n, wide, groups=2), nn.GroupNorm(2, wide), nn.SiLU(), conv(wide, n)),
        lambda: nn.Sequential(nn.ConvTranspose2d(n, wide, 3, 1, 1, groups=2), nn.ReLU(), conv(wide, n)),
        lambda: nn.Sequential(conv(n, 2 * n), nn.GLU(1)),
        lambda: Custom(lambda m, x: m.b(shuffled(m.a(x), 2)), a=conv(n, wide), b=conv(wide, n)),
        lambda: Custom(
            lambda m, x: x * m.b(m.a(x.mean((2, 3))).relu()).sigmoid()[..., None, None],
            a=nn.Linear(n, wide), b=nn.Linear(wide, n),
        ),
        lambda: Custom(lambda m, x: m.a(m.a(x).tanh()), a=conv(n, n)),
        lambda: Custom(lambda m, x: m.b(m.a(x).roll(1, 1)), a=conv(n, wide), b=conv(wide, n)),
    ]

def tied():
    block = Custom(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(12, 12), b=nn.Linear(12, 12))
    block.b.weight = block.a.weight
    return block

def added(block, norm):
    return Custom(lambda m, x: x + m.block(m.norm(x)), norm=norm(12), block=block)

on_sequences = [
    lambda: added(chance.choice([Grouped, Packed, Square])(), chance.choice([nn.LayerNorm, nn.RMSNorm, OwnRMSNorm])),
    lambda: nn.TransformerEncoderLayer(12, 3, 10, batch_first=True),
    lambda: Custom(
        lambda m, x: m.b(m.a(x)[0]),
        a=chance.choice([nn.LSTM, nn.GRU])(12, 5, chance.randint(1, 2), batch_first=True, bidirectional=True),
        b=nn.Linear(10, 12),
    ),
    lambda: Custom(lambda m, x: m.b(m.a(x).view(len(x), 6, 7).relu()), a=nn.Linear(12, 7), b=nn.Linear(7, 12)),
    tied,
]
model = nn.Sequential(
    conv(1, 8),
    *(make() for make in chance.sample(on_images(8), 2)),
    Custom(lambda m, x: m.a(x.transpose(1, 2).flatten(2)), a=nn.Linear(48, 12)),
    *(make() for make in chance.sample(on_sequences, 2)),
    nn.Flatten(),
    nn.Linear(72, 3),
)
optimizer = chance.choice([
    lambda p: torch.optim.AdamW(p, 0.003, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, 0.003, momentum=0.9, weight_decay=0.01),
    lambda p: torch.optim.Adafactor(p, 0.003),
])(model.parameters())
"""
# The changes of shape are listed twice, so that they are chosen more often.
OPERATIONS = (
    "freeze unfreeze freeze_bias freeze_incoming lr zero reinit weights biases "
    "sort prune grow sort prune grow save restore"
).split()


def act(run, chance, name):
    layer = chance.choice(run.layers())
    neurons = chance.sample(range(layer.neurons), min(layer.neurons, chance.randint(1, 3)))
    if chance.random() < 0.05:
        neurons.append(layer.neurons)  # out of range
    if layer.heads and chance.random() < 0.5:
        chosen = {"heads": [chance.randrange(layer.heads)]}
    else:
        chosen = {"neurons": neurons}
    incoming = chance.randrange(layer.incoming)
    match name:
        case "freeze" | "unfreeze" | "reinit" | "prune":
            return getattr(run, name)(layer.id, **chosen)
        case "freeze_bias":
            return run.freeze(layer.id, **chosen, bias=True)
        case "freeze_incoming":
            return run.freeze(layer.id, **chosen, incoming=incoming)
        case "lr" | "zero":
            factor = {"factor": chance.choice([0.1, 2])} if name == "lr" else {}
            return getattr(run, name)(layer.id, **chosen, **factor, incoming=chance.choice([None, incoming]))
        case "weights" | "biases":
            old = np.array(getattr(run.weights(layer.id, neurons), name))
            return run.override(layer.id, neurons, **{name: 0.01 - old})
        case "sort":
            return run.sort(layer.id, chance.choice(["weight_norm", "trigger_rate"]))
        case "grow":
            return run.grow(layer.id, chance.randint(1, 3))
        case "save":
            return run.checkpoint()
    return run.restore(chance.choice(run.checkpoints()).id)


def frozen_values(state):
    """The frozen values of each layer, found from its Rates rather than from the scalers that enforce them."""
    found = {}
    for layer in state.network.by_id.values():
        rates = state.network.rates[layer.id]
        for i, part in enumerate(layer.parts()):
            frozen = {"weight": rates.frozen_weights, "bias": rates.frozen_bias}.get(part.role, False) | rates.frozen
            found[layer.id, i] = part.take(index_on(part.tensor, np.flatnonzero(frozen))).tolist()
            if part.linked and rates.frozen_links is not None:
                found[layer.id, i, "links"] = part.rows().masked_select(part.spread(rates.frozen_links)).tolist()
    return found


def frozen_keys(state):
    return {
        (layer.id, int(key)): bool(frozen)
        for layer in state.network.layers
        for key, frozen in zip(state.neurons.keys(layer), state.network.rates[layer.id].frozen)
    }


def snapshot(run):
    def rest(state):
        network = state.network.state_dict()
        rates = [[np.asarray(v).tolist() for v in own.values()] for own in network["rates"].values()]
        ages = {name: [t.tolist() for t in pair] for name, pair in network["youth"].items()}
        return torch.get_rng_state().tolist(), network["sizes"], network["attributes"], rates, ages

    return run.bits(), run.read(rest), run.status().layout_version


@pytest.mark.parametrize("seed", seeds(1, of=12))
def test_any_sequence_on_any_model(serve, seed):
    chance = random.Random(seed)
    run = serve(f"chance = random.Random({seed})", BLOCKS)
    run.step(1)
    for layer in run.layers():
        run.freeze(layer.id, [1])
    applied = set()
    for name in chance.sample(OPERATIONS * 2, 2 * len(OPERATIONS)):
        before, keys = snapshot(run), run.read(frozen_keys)
        try:
            act(run, chance, name)
            applied.add(name)
        except Refused as refusal:
            assert refusal.code not in UNEXPECTED, refusal
            assert snapshot(run) == before, refusal
        if name not in ("freeze", "unfreeze", "restore"):
            after = run.read(frozen_keys)
            assert all(after.get(key, frozen) == frozen for key, frozen in keys.items())
        frozen, weights = run.read(frozen_values), run.bits()
        assert np.isfinite(run.step(2).values["train-loss"])
        assert run.read(frozen_values) == frozen, name
        assert run.bits() != weights
    assert len(applied) >= 12

    # A crash loses nothing: the run finds its way back from its last checkpoint.
    run.freeze(0, [0], incoming=0)
    run.set(name="the last edit")
    before = run.bits()
    run.close(save=False)
    run = serve()
    run.until("paused")
    assert run.bits() == before
