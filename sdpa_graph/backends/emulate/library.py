"""Loads the runtime and compiled kernels into this process. The records mirror runtime/launch.h."""

import _ctypes
import ctypes
import functools
import tempfile
import weakref
from ctypes import POINTER, c_char_p, c_double, c_int, c_uint64, c_void_p

from sdpa_graph.backends.emulate.toolchain import toolchain
from sdpa_graph.backends.launch import Kernel
from sdpa_graph.errors import DeviceError


class BufferRecord(ctypes.Structure):
    _fields_ = (("begin", c_uint64), ("end", c_uint64), ("name", c_char_p))


class LaunchRecord(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("params", c_void_p),
        *((name, c_int) for name in ("params_bytes", "blocks", "threads", "cluster", "shared_bytes", "wave_size")),
        *((name, c_int) for name in ("resident_blocks", "registers", "overlaps_previous")),
    )


class JobRecord(ctypes.Structure):
    _fields_ = (
        ("launches", POINTER(LaunchRecord)),
        ("buffers", POINTER(BufferRecord)),
        ("launch_count", c_int),
        ("buffer_count", c_int),
        ("seed", c_uint64),
        ("seconds", c_double),
        ("detect_races", c_int),
        ("failed_launch", c_int),
        ("error", c_void_p),
    )


def _load(binary: bytes, name: str) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="sdpa_graph_", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name)
        except OSError as error:
            raise DeviceError(f"emulation could not load {name}: {error}") from None


@functools.cache
def _runtime() -> ctypes.CDLL:
    """Kernels bind to the first copy that was loaded, so if two threads each load one, both must use that."""
    _load(toolchain().runtime(), "its runtime")
    return ctypes.CDLL(toolchain().runtime_name)


def run_job(job: JobRecord) -> str | None:
    """The error, if a launch fails."""
    _runtime().sdpa_emulate_run(ctypes.byref(job))
    if not job.error:
        return None
    message = ctypes.string_at(job.error).decode(errors="replace")
    _runtime().sdpa_emulate_free(c_void_p(job.error))
    return message


class LoadedKernel:
    """`threads`, `resident_blocks` and `params_bytes` are what its entry point was compiled for."""

    def __init__(self, kernel: Kernel, binary: bytes) -> None:
        _runtime()
        library = _load(binary, kernel.name)
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self.binary = binary
        try:
            self.entry = ctypes.cast(library[kernel.name], c_void_p).value
            self.threads, self.resident_blocks, self.params_bytes = (c_int * 3).in_dll(library, f"{kernel.name}_bounds")
        except (AttributeError, ValueError):
            raise DeviceError(f"the binary has no entry point {kernel.name}") from None
