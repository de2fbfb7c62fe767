"""Small models in the ways that people write attention, gates, groups and recurrence. All take a (4, 2, 6, 6) batch."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import Custom, conv, head


def tokens(x):
    return (x[:, 0, 0] * 3).abs().long().clamp(max=9)


class OwnRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()


class Square(nn.Module):
    """Fused queries, keys and values, with a head size worked out from the input's width."""

    def __init__(self, width=12, heads=3):
        super().__init__()
        self.n_embd, self.n_head, self.block_size = width, heads, 12
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(1, 1, 12, 12).tril().bool())

    def forward(self, x):
        B, T, C = x.shape
        assert self.block_size >= T
        q, k, v = (
            t.view(B, T, self.n_head, C // self.n_head).transpose(1, 2) for t in self.qkv(x).split(self.n_embd, 2)
        )
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(~self.mask[:, :, :T, :T], -math.inf)
        return self.proj((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(B, T, C))


class Packed(nn.Module):
    """One view for queries, keys and values, with as many heads as each has neurons."""

    def __init__(self, width=12, heads=4):
        super().__init__()
        self.num_heads, self.head_dim = heads, 4
        self.qkv, self.proj = nn.Linear(width, 12 * heads), nn.Linear(4 * heads, width)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4).unbind()
        weights = (torch.einsum("bhid,bhjd->bhij", q, k) * self.temperature).softmax(-1)
        return self.proj(torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2))


class Grouped(nn.Module):
    """Grouped queries, a rotary table, and one norm for all heads."""

    def __init__(self, width=12, fused=False, repeat=False):
        super().__init__()
        self.n_heads, self.n_kv_heads = 6, 3
        self.sizes = [24, 12, 12]
        self.fused, self.repeat = fused, repeat
        if fused:
            self.qkv = nn.Linear(width, 48)
        else:
            self.q, self.k, self.v = (nn.Linear(width, size, bias=False) for size in self.sizes)
        self.q_norm, self.proj = OwnRMSNorm(4), nn.Linear(24, width)
        self.register_buffer("angles", torch.outer(torch.arange(6.0), torch.tensor([1, 0.1] * 2)), persistent=False)

    def rotated(self, x):
        return x * self.angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * self.angles.sin()

    def forward(self, x):
        q, k, v = self.qkv(x).split(self.sizes, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q = self.rotated(self.q_norm(q.unflatten(2, (self.n_heads, 4))).transpose(1, 2))
        k, v = (t.unflatten(2, (self.n_kv_heads, 4)).transpose(1, 2) for t in (k, v))
        k = self.rotated(k)
        if self.repeat:
            k, v = (t.repeat_interleave(self.n_heads // self.n_kv_heads, 1) for t in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=not self.repeat)
        return self.proj(y.transpose(1, 2).flatten(2))


class Language(nn.Module):
    def __init__(self, attention, tied=False):
        super().__init__()
        self.d_model = 12
        self.words, self.places = nn.Embedding(10, 12), nn.Parameter(torch.zeros(1, 12, 12))
        self.norm, self.attention = nn.LayerNorm(12), attention
        self.up, self.down, self.out = nn.Linear(12, 12), nn.Linear(6, 12), nn.Linear(12, 10, bias=False)
        if tied:
            self.out.weight = self.words.weight

    def forward(self, x):
        x = self.words(tokens(x)) * math.sqrt(self.d_model) + self.places[:, :6]
        x = x + self.attention(self.norm(x))
        gate, value = self.up(x).chunk(2, -1)
        return self.out(x + self.down(F.silu(gate) * value))


def torch_attention(m, x):
    h = m.a(x[:, 0]).transpose(0, 1)
    padding = torch.arange(6) > 2 + torch.arange(len(x))[:, None]
    return m.out((h + m.attention(h, h, h, key_padding_mask=padding)[0]).mean(0))


def cross_attention(m, x):
    keys = m.b(x[:, 1])
    return m.out(m.attention(m.a(x[:, 0]), keys, keys, need_weights=False)[0][:, 0])


def transformer(m, x):
    h = m.words(tokens(x))
    padding = torch.arange(6) > 2 + torch.arange(len(x))[:, None]
    return m.out(m.body(h, h[:, :4], src_key_padding_mask=padding, memory_key_padding_mask=padding))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_dim, self.layers = 5, 2
        self.words = nn.Embedding(10, 7, padding_idx=0)
        self.lstm, self.out = nn.LSTM(7, 5, 2, batch_first=True, bidirectional=True), nn.Linear(5, 3)

    def forward(self, x):
        start = x.new_zeros(2 * self.layers, len(x), self.hidden_dim)
        y = self.lstm(self.words(tokens(x)), (start, start))[0]
        return self.out((y[:, :, : self.hidden_dim] + y[:, :, self.hidden_dim :]).max(1)[0])


def packed(m, x):
    lengths = torch.tensor([3, 6, 2, 5])[: len(x)]
    y, last = m.gru(pack_padded_sequence(m.a(x[:, 0]), lengths, batch_first=True, enforce_sorted=False))
    y = pad_packed_sequence(y, batch_first=True)[0][torch.arange(len(x)), lengths - 1]
    return m.out(torch.cat([y, last[-2], last[-1]], 1))


def cells(m, x):
    state = None
    steps = []
    for step in m.a(x[:, 0]).unbind(1):
        state = m.cell(step, state)
        steps.append(m.second(state[0], steps[-1] if steps else None))
    return m.out(torch.stack(steps, 1))


def shuffled(x, groups):
    n, channels, h, w = x.shape
    return x.view(n, groups, channels // groups, h, w).transpose(1, 2).reshape(n, channels, h, w)


def cross_stage(m, x):
    kept, changed = m.a(x).chunk(2, 1)
    return m.out(m.join(torch.cat([kept, changed, m.b(changed).relu()], 1)).mean((2, 3)))


def experts(m, x):
    x = m.a(x[:, 0]).flatten(0, 1)
    mixed = torch.zeros_like(x)
    chosen = torch.arange(len(x)) % 2  # the third expert gets no rows
    for i, expert in enumerate(m.experts):
        rows = (chosen == i).nonzero()[:, 0]
        if i:
            mixed.index_add_(0, rows, expert(x[rows]))
        else:
            mixed[rows] += expert(x[rows])
    return m.out(torch.cat([x + mixed, x[:, x.shape[1] :]], 1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.channels = 5
        self.a, self.b = nn.Linear(72, 20), nn.Linear(45, 16)
        self.up, self.unflatten, self.out = nn.ConvTranspose2d(5, 5, 2), nn.Unflatten(1, (4, 2, 2)), conv(4, 1)

    def forward(self, x):
        x = self.up(self.a(x.flatten(1)).view(-1, self.channels, 2, 2))
        return self.out(self.unflatten(self.b(x.flatten(1))))


MODELS = {
    "square_attention": lambda: Language(Square(), tied=True),
    "packed_attention": lambda: Language(Packed()),
    "grouped_queries": lambda: Language(Grouped()),
    "repeated_keys": lambda: Language(Grouped(repeat=True)),
    "fused_grouped_queries": lambda: Language(Grouped(fused=True)),
    "torch_attention": lambda: Custom(
        torch_attention,
        a=nn.Linear(6, 12),
        attention=nn.MultiheadAttention(12, 3, add_bias_kv=True, add_zero_attn=True),
        out=nn.Linear(12, 3),
    ),
    "cross_attention": lambda: Custom(
        cross_attention,
        a=nn.Linear(6, 12),
        b=nn.Linear(6, 5),
        attention=nn.MultiheadAttention(12, 3, kdim=5, vdim=5, batch_first=True),
        out=nn.Linear(12, 3),
    ),
    "transformer": lambda: Custom(
        transformer,
        words=nn.Embedding(10, 16),
        body=nn.Transformer(16, 4, 1, 1, 10, batch_first=True),
        out=nn.Linear(16, 3),
    ),
    "lstm": Remembering,
    "packed_gru": lambda: Custom(
        packed, a=nn.Linear(6, 7), gru=nn.GRU(7, 5, batch_first=True, bidirectional=True), out=nn.Linear(20, 3)
    ),
    "encoder_decoder": lambda: Custom(
        lambda m, x: m.out(m.decoder(x[:, 1], m.encoder(x[:, 0])[1])[0]),
        encoder=nn.RNN(6, 5, nonlinearity="relu", bias=False, batch_first=True),
        decoder=nn.GRU(6, 5, batch_first=True),
        out=nn.Linear(5, 3),
    ),
    "cells": lambda: Custom(
        cells, a=nn.Linear(6, 7), cell=nn.LSTMCell(7, 5), second=nn.GRUCell(5, 4), out=nn.Linear(4, 3)
    ),
    "bag": lambda: Custom(lambda m, x: m.out(m.bag(tokens(x))), bag=nn.EmbeddingBag(10, 6), out=nn.Linear(6, 3)),
    "glu": lambda: nn.Sequential(conv(2, 12), nn.GLU(1), *head(6)),
    "shuffle": lambda: Custom(
        lambda m, x: m.out(m.c(shuffled(m.b(m.a(x).relu()), 2)).mean((2, 3))),
        a=conv(2, 8),
        b=conv(8, 16, groups=2),
        c=conv(16, 8, groups=2),
        out=nn.Linear(8, 3),
    ),
    "shuffle_module": lambda: nn.Sequential(conv(2, 12), nn.ChannelShuffle(3), conv(12, 12, groups=12), *head(12)),
    "cross_stage": lambda: Custom(cross_stage, a=conv(2, 8), b=conv(4, 5), join=conv(13, 4), out=nn.Linear(4, 3)),
    "multiplier": lambda: nn.Sequential(conv(2, 5), conv(5, 10, groups=5), nn.ReLU(), *head(10)),
    "grouped_transposed": lambda: nn.Sequential(
        conv(2, 8), nn.ConvTranspose2d(8, 12, 2, groups=2), nn.BatchNorm2d(12), nn.ReLU(), *head(12)
    ),
    "depthwise_transposed": lambda: nn.Sequential(conv(2, 5), nn.ConvTranspose2d(5, 10, 2, groups=5), *head(10)),
    "group_norm": lambda: nn.Sequential(conv(2, 12), nn.GroupNorm(3, 12), nn.ReLU(), *head(12)),
    "own_norm": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 8), OwnRMSNorm(8), nn.Linear(8, 3)),
    "pixel_shuffle": lambda: nn.Sequential(
        conv(2, 16), nn.PixelShuffle(2), conv(4, 5), nn.PixelUnshuffle(2), *head(20)
    ),
    "maxout": lambda: Custom(
        lambda m, x: m.b(m.a(x.flatten(1)).view(len(x), -1, 2).max(2)[0]), a=nn.Linear(72, 10), b=nn.Linear(5, 3)
    ),
    "decoder": Decoder,
    "experts": lambda: Custom(
        experts,
        a=nn.Linear(6, 7),
        experts=nn.ModuleList(nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)) for _ in range(3)),
        out=nn.Linear(7, 3),
    ),
}
