"""Causal attention on the default GPU at 16,000 and 160,000 tokens: time a score, and workspace a token."""

import statistics

from _shapes import Shape, runner

import sdpa_graph as sg

print(sg.describe_device())
for tokens in (16_000, 160_000):
    shape = Shape(1, 8, 8, tokens, tokens, 128, causal=True)
    pack, scores = shape.pack(), shape.heads * tokens * (tokens + 1) / 2
    for backward, direction in enumerate(("forward", "backward")):
        graph = shape.declare(backward)
        ms = statistics.median(sg.time_ms(runner(graph, pack), repeats=3))
        print(
            f"{tokens:7} tokens, {direction:8}: {ms:7.2f} ms, {ms * 1e9 / scores:.2f} ps a visible score;"
            f" {graph.get_workspace_size() / tokens:.0f} bytes of workspace a token"
        )
