"""Every kernel of every family through each chip's real compiler, which rejects what emulation's g++ may accept.

A kernel here is a header with an entry point. A new one fails the first test until one of the examples launches it.
"""

import functools
import re

import pytest
from support.graphs import T, dense, new_graph, scalar
from support.harness import backward_call, forward_call
from support.machine_code import compiled
from support.places import CPU

import sdpa_graph as sg
from sdpa_graph.backends.compilers.headers import KERNELS
from sdpa_graph.cli.check.cases import E4M3, Case
from sdpa_graph.engines.registry import ENGINES, rank
from sdpa_graph.frontend.properties import chip_target

# Other chips take the same paths through the sources as one of these. test_portable_binaries.py has their main kernels.
GENERATIONS = ("sm_80", "sm_90", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1151", "gfx1201")
PLAIN = Case(b=1, h=2, hk=1, sq=130, d=32)
STEP = Case(h=4, hk=1, sq=70, skv=1500, d=32, page=16, lens_q=(1, 70), lens_kv=(1500, 90), right=0, bottom_right=True)
FORWARD = [
    PLAIN.but(mask_mod="documents"),
    PLAIN.but(block_lists=(48, 200, "h"), dropout=0.25, rng_dump=True),
    PLAIN.but(sq=1, skv=4000),
    PLAIN.but(d=128, dtype=E4M3),
    STEP.but(ragged=True, cache_dtype=E4M3),
    STEP.but(sq=1, lens_q=(1, 1)),
    STEP.but(h=16, sq=1, lens_q=(1, 1), d=576, dv=512, v_in_k=True),
]
BACKWARD = [
    PLAIN.but(d=64, mask_mod="documents"),
    PLAIN.but(bias="qk", sink=True, deterministic=True),
    PLAIN.but(score_mod="relative_bias", learns=True),
    PLAIN.but(d=320),
]


def other_nodes():
    g = new_graph(intermediate_data_type=T.HALF)
    x, w, scale = dense(g, (1, 2, 64, 64)), dense(g, (1, 1, 64, 64)), dense(g, (1, 1, 1, 64))
    epsilon, rows = scalar(g, is_pass_by_value=True), dense(g, (1, 2, 64, 1), T.FLOAT)
    normed, _ = g.rmsnorm(sg.norm_forward_phase.INFERENCE, x, scale, None, epsilon)
    g.append_to_cache(x, dense(g, (1, 2, 128, 64), T.FP8_E4M3), descale_k=0.5)
    for result in (
        g.gelu(g.matmul(x, w)),
        g.sin(x),
        g.rope(normed, dense(g, (64, 1, 1, 64), T.FLOAT)),
        *g.rmsnorm_backward(x, x, scale, rows),
        g.reduction(x, sg.reduction_mode.AMAX).set_dim([1, 1, 1, 1]),
        g.transpose(x, [0, 1, 3, 2]),
        *g.merge_states([x, x], [rows, rows]),
        *g.block_lists(lambda g, b, h, i, j: i >= j, (1, 1, 300, 300))[0][:4],
    ):
        result.set_output(True)
    return g


@functools.cache
def problems():
    calls = [*(forward_call(case, CPU) for case in FORWARD), *(backward_call(case, CPU) for case in BACKWARD)]
    return [
        problem for graph in (*(call.graph for call in calls), other_nodes()) for problem in graph._frozen().problems
    ]


@functools.cache
def kernels_by_header(chip):
    target, kernels = chip_target(chip), {}
    for problem in problems():
        for choice in (choice for engine in ENGINES for choice in rank(engine, problem, target)):
            for launch in choice.family.program(problem, choice.config, target).launches:
                kernels.setdefault(re.findall(r'#include "(.*)"', launch.kernel.source)[-1], launch.kernel)
    return kernels


def test_the_examples_launch_every_kernel():
    entry_point = re.compile(r"^DEVICE void run\(", re.MULTILINE)
    headers = [path for path in KERNELS.glob("*/*.h") if entry_point.search(path.read_text(encoding="utf-8"))]
    launched = kernels_by_header("sm_90").keys() | kernels_by_header("gfx90a").keys()
    assert launched == {path.relative_to(KERNELS).as_posix() for path in headers}


@pytest.mark.slow
@pytest.mark.parametrize("chip", GENERATIONS)
def test_they_compile(chip):
    for header, kernel in kernels_by_header(chip).items():
        assert compiled(kernel, chip).startswith(b"\x7fELF"), header
