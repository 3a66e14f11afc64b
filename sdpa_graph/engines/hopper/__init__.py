"""The engine for sm_90a: persistent, warp-specialised kernels on wgmma and the tensor copy engine."""

from sdpa_graph.engines.family import Engine
from sdpa_graph.engines.hopper.backward import BackwardFamily
from sdpa_graph.engines.hopper.decode import DecodeFamily
from sdpa_graph.engines.hopper.forward import ForwardFamily
from sdpa_graph.engines.hopper.matmul import MatmulFamily

HOPPER = Engine("hopper", (ForwardFamily(), DecodeFamily(), BackwardFamily(), MatmulFamily()))
