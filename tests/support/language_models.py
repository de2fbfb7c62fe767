"""Tiny language models, each with its attention, MLP and embedding layers by name."""

import math

import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    """As nanoGPT has it."""

    def __init__(self, width, heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.n_head, self.n_embd = heads, width

    def forward(self, x):
        B, T, C = x.size()
        pieces = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (piece.view(B, T, self.n_head, C // self.n_head).transpose(1, 2) for piece in pieces)
        return self.c_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(B, T, C))


class GPT(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.wte, self.norm, self.attn = nn.Embedding(20, width), nn.LayerNorm(width), Attention(width, 4)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))
        self.lm_head = nn.Linear(width, 20, bias=False)
        self.lm_head.weight = self.wte.weight
        self.d_model = width  # only a factor, so an edit leaves it alone

    def forward(self, idx):
        x = self.wte(idx) * math.sqrt(self.d_model)
        x = x + self.attn(self.norm(x))
        return self.lm_head(x + self.mlp(x))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 12, "n_embd": 16, "n_layer": 1, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.3, tie_word_embeddings=True))


def logits_of(output):
    return getattr(output, "logits", output)
