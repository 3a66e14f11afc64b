"""Runs GPU kernels on the processor, strictly, to prove their logic with no GPU. See docs/emulation.md."""

from sdpa_graph.backends.emulate.compiler import HostCompiler
from sdpa_graph.backends.emulate.device import EmulatedDevice
from sdpa_graph.backends.emulate.settings import multiprocessors

__all__ = ["EmulatedDevice", "HostCompiler", "multiprocessors"]
