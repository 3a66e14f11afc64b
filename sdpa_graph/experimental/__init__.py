"""cuDNN's experimental API. It needs torch."""

from sdpa_graph.experimental import ops

__all__ = ["ops"]
