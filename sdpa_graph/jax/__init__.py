"""Attention for JAX. docs/frameworks.md describes it."""

from sdpa_graph.attention_graphs import PLANS as plan_cache
from sdpa_graph.jax.attention import dot_product_attention

__all__ = ["dot_product_attention", "plan_cache"]
