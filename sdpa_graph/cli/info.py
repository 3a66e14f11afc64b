"""`info`: what this machine can run and compile, and what to install for the rest."""

import argparse
import os
import platform
from collections.abc import Callable, Iterator

import sdpa_graph
from sdpa_graph.backends.architectures import ARCHITECTURES, Architecture
from sdpa_graph.backends.cache_folder import cache_folder
from sdpa_graph.backends.compilers import compiler_for, gpu_compiler
from sdpa_graph.backends.detection import survey_cuda, survey_hip
from sdpa_graph.backends.device import Device, Target
from sdpa_graph.backends.devices import open_device, resolve_name
from sdpa_graph.backends.gpu import GpuDevice
from sdpa_graph.planning import kernel_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    print(f"sdpa_graph {sdpa_graph.__version__} on Python {platform.python_version()}, {platform.platform(terse=True)}")
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("SDPA_GRAPH_")]
    sections = {
        "Devices": _devices(),
        "Compilers": _compilers(),
        "Kernel cache": _cache(),
        "Settings": settings or ["none"],
    }
    for title, lines in sections.items():
        print(f"\n{title}", *lines, sep="\n  ")
    return 0


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except (RuntimeError, ValueError) as error:
        return str(error)


def _devices() -> Iterator[str]:
    yield f"default: {_or_reason(lambda: resolve_name(None))}"
    yield _describe(open_device("cpu"))
    for kind, vendor, survey in (("cuda", "NVIDIA", survey_cuda), ("hip", "AMD", survey_hip)):
        try:
            first = open_device(kind)
        except RuntimeError as error:
            present, obstacle = survey()
            yield f"{kind}: {obstacle or error if present else f'no {vendor} GPU is visible'}"
            continue
        for ordinal in range(first.count if isinstance(first, GpuDevice) else 0):
            yield _or_reason(lambda: _describe(open_device(f"{kind}:{ordinal}")))  # noqa: B023
    yield "emulate:ARCH: runs a chip's kernels on the processor, for any chip below"


def _describe(device: Device) -> str:
    target = device.target
    chip = f", {target.arch.name}, {target.multiprocessors} multiprocessors" if target.arch else ""
    return f"{device.name}: {device.description}{chip}"


def _compilers() -> Iterator[str]:
    def version(arch: Architecture) -> str:
        return _or_reason(lambda: gpu_compiler(arch).version).replace(arch.name, "the chip")

    chips: dict[str, list[str]] = {}
    for arch in ARCHITECTURES.values():
        chips.setdefault(version(arch), []).append(arch.name)
    yield from (f"{' '.join(names)}: {compiler}" for compiler, names in chips.items())
    emulated = Target("emulate", next(iter(ARCHITECTURES.values())), 1)
    yield "emulation: " + _or_reason(lambda: compiler_for(emulated).identity.partition(" lib")[0])


def _cache() -> Iterator[str]:
    count, size = kernel_cache.disk_usage()
    yield str(cache_folder())
    yield f"{count} kernels, {size / 2**20:.1f} of {kernel_cache.DISK_LIMIT_BYTES >> 20} MiB"
    if obstacle := kernel_cache.disk_obstacle():
        yield f"new kernels are not kept: {obstacle}; set SDPA_GRAPH_CACHE_DIR to a folder of your own"
