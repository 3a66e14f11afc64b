"""cuDNN's operators for torch."""

from sdpa_graph.experimental.ops.sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
