"""What the compilers for GPUs share."""

import logging
import time
from abc import ABC, abstractmethod

from sdpa_graph.backends.architectures import Architecture
from sdpa_graph.backends.compilers.headers import included_headers
from sdpa_graph.backends.launch import Kernel
from sdpa_graph.errors import CompileError

_logger = logging.getLogger(__name__)

AMD_FLAGS = ("-std=c++20", "-O3", "-DSDPA_AMD")


class GpuCompiler(ABC):
    """Constructing one raises CompileError if it is not installed. Its methods may run in many threads at once."""

    def __init__(self, arch: Architecture, version: str, flags: tuple[str, ...]) -> None:
        self.arch, self.version, self.flags = arch, version, flags
        self.identity = " ".join((version, *flags))

    def compile(self, kernel: Kernel) -> bytes:
        return self.compile_with_log(kernel)[0]

    def compile_with_log(self, kernel: Kernel) -> tuple[bytes, str]:
        """The binary, and the compiler's warnings and remarks."""
        start = time.perf_counter()
        binary, log = self._run(kernel, included_headers(kernel.source, self.arch))
        what = f"{kernel.name} for {self.arch.compiler_target}"
        if binary is None:
            raise CompileError(f"{self.version} could not compile {what}:\n{log}")
        _logger.info("%s compiled %s in %.2f s", self.version, what, time.perf_counter() - start)
        _logger.debug("%s", log)
        return binary, log

    @abstractmethod
    def _run(self, kernel: Kernel, headers: dict[str, str]) -> tuple[bytes | None, str]:
        """The binary, or None if the source was rejected, and the log."""
