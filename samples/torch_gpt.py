"""Trains a small GPT to count, and checks each step's loss against the same run on torch's attention."""

import sys

import torch
from torch import nn
from torch.nn import functional

import sdpa_graph.torch

VOCABULARY, TOKENS, HEADS, WIDTH, STEPS = 64, 64, 2, 128, 12
device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)  # views, which are read in place
        x = x + self.out(self.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(attention):
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(attention), Block(attention), nn.Linear(WIDTH, VOCABULARY)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(STEPS):
        text = ((torch.randint(VOCABULARY, (4, 1)) + torch.arange(TOKENS + 1)) % VOCABULARY).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


ours = list(train(sdpa_graph.torch.scaled_dot_product_attention))
theirs = list(train(functional.scaled_dot_product_attention))
for step, (got, want) in enumerate(zip(ours, theirs, strict=True)):
    print(f"step {step:2} on {device}: loss {got:.4f}, and with torch's attention {want:.4f}")
    if not abs(got - want) <= (2e-2 if device == "cuda" else 1e-4):
        sys.exit("The losses differ.")
if not ours[-1] < ours[0] / 4:
    sys.exit("The model did not learn.")
