"""The portable engine: one source over a matrix atom, for AMD's chips and for NVIDIA's from sm_80 on."""

from sdpa_graph.engines.family import Engine
from sdpa_graph.engines.portable.backward import BackwardFamily
from sdpa_graph.engines.portable.forward import ForwardFamily

PORTABLE = Engine("portable", (ForwardFamily(), BackwardFamily()))
