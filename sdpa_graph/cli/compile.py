"""`compile`: builds the common plans for a chip that need not be present, and shows what each kernel uses."""

import argparse
import itertools
from pathlib import Path

import sdpa_graph
from sdpa_graph.backends.architectures import ARCHITECTURES, architecture_of
from sdpa_graph.backends.compilers import gpu_compiler
from sdpa_graph.backends.compilers.resources import resources_of
from sdpa_graph.backends.launch import Kernel
from sdpa_graph.cli.tables import Table, print_table
from sdpa_graph.planning.kernel_cache import binaries_for

_DATA_TYPES = {
    "fp16": sdpa_graph.data_type.HALF,
    "bf16": sdpa_graph.data_type.BFLOAT16,
    "fp32": sdpa_graph.data_type.FLOAT,
}
_BATCH, _HEADS, _TOKENS = 4, 16, 4096  # enough to fill any chip; kernels take these at run time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, help=f"one of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where the binaries go")
    parser.add_argument("--direction", nargs="+", choices=("fwd", "bwd"), default=["fwd", "bwd"])
    parser.add_argument("--dtype", nargs="+", choices=_DATA_TYPES, default=["fp16", "bf16"], help="default: fp16 bf16")
    parser.add_argument(
        "--head-dim", nargs="+", type=int, default=[64, 128, 256], metavar="D", help="default: 64 128 256"
    )
    parser.add_argument("--mask", nargs="+", choices=("plain", "causal"), default=["plain", "causal"])


def run(options: argparse.Namespace) -> int:
    if min(options.head_dim) < 1:
        raise ValueError(f"--head-dim has {min(options.head_dim)}, but each must be at least 1")
    arch = architecture_of(options.arch)
    compiler, properties = gpu_compiler(arch), sdpa_graph.create_device_properties(arch.name)
    options.out.mkdir(parents=True, exist_ok=True)
    kernels: dict[Kernel, str] = {}  # with the first plan that uses it
    for direction, dtype, dim, mask in itertools.product(
        options.direction, options.dtype, options.head_dim, options.mask
    ):
        graph = sdpa_graph.pygraph(io_data_type=_DATA_TYPES[dtype], device_property=properties)
        _declare(graph, direction == "bwd", dim, mask == "causal")
        for launch in graph._ranked().best().launches:
            kernels.setdefault(launch.kernel, f"{direction}_{dtype}_d{dim}_{mask}")
    binaries, rows = binaries_for(kernels, properties._target), []
    stems: set[str] = set()
    for kernel, plan in kernels.items():
        stem = next(
            name for n in itertools.count() if (name := f"{plan}.{kernel.name}{f'.{n}' if n else ''}") not in stems
        )
        stems.add(stem)
        (options.out / f"{stem}.{'cubin' if arch.vendor == 'nvidia' else 'hsaco'}").write_bytes(binaries[kernel])
        used = resources_of(binaries[kernel])
        shared = kernel.shared_bytes + used.static_shared_bytes
        waves = arch.waves_per_simd(used.registers, kernel.threads, shared)
        rows.append([plan, kernel.name, *map(str, (kernel.threads, used.registers, shared, used.scratch_bytes, waves))])
    titles = ["plan", "kernel", "threads", "registers", "LDS bytes", "spill bytes", "waves/SIMD"]
    print_table(Table(titles, rows, text_columns=2))
    print(f"{compiler.version} compiled {len(rows)} kernels for {arch.compiler_target} into {options.out}")
    return 0


def _declare(graph: sdpa_graph.Graph, backward: bool, dim: int, causal: bool) -> None:
    shape, stride = (_BATCH, _HEADS, _TOKENS, dim), (_TOKENS * _HEADS * dim, dim, _HEADS * dim, 1)
    q, k, v = (graph.tensor(shape, stride) for _ in range(3))
    if backward:
        stats = graph.tensor((*shape[:3], 1), (_HEADS * _TOKENS, _TOKENS, 1, 1), sdpa_graph.data_type.FLOAT)
        o, do = (graph.tensor(shape, stride) for _ in range(2))
        outputs = graph.sdpa_backward(q, k, v, o, do, stats, attn_scale=dim**-0.5, use_causal_mask=causal)
    else:
        outputs = graph.sdpa(q, k, v, generate_stats=True, attn_scale=dim**-0.5, use_causal_mask=causal)
    for output in outputs:
        output.set_output(True)
