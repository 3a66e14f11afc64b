"""What the hopper engine makes of a matmul on an sm_90 that is not here, and what NVRTC makes of its kernels."""

import re

import pytest
from support import absent_chips
from support.absent_chips import tensor

import sdpa_graph as sg
from sdpa_graph.backends.compilers.headers import included_headers
from sdpa_graph.backends.compilers.nvrtc import Nvrtc
from sdpa_graph.backends.compilers.resources import resources_of
from sdpa_graph.backends.compilers.rtc import run_program
from sdpa_graph.engines.hopper.matmul_config import MatmulConfig as Config

T = sg.data_type


def declare(m, n, k, batch=1, dtype=T.HALF, before=lambda g, a: a, after=lambda g, c: c, config=None):
    graph = sg.pygraph(io_data_type=dtype, intermediate_data_type=T.FLOAT, sm_version=90)
    after(graph, graph.matmul(before(graph, tensor(graph, (batch, m, k))), tensor(graph, (batch, k, n)))).set_output(
        True
    )
    graph.select_config(config and config.name)
    return graph


def plan_of(*sizes, **options):
    return declare(*sizes, **options)._ranked().best()


def bias_relu(g, c):
    return g.relu(g.bias(c, tensor(g, (4096,))))


def test_one_kernel_serves_many_sizes():
    sizes = [(4096, 4096, 4096, 1), (8192, 8192, 8192, 1), (4001, 4072, 1000, 3), (1, 8, 8, 1)]
    configs = [Config(band=4), Config(band=8)]
    assert len({x.kernel for size in sizes for c in configs for x in plan_of(*size, config=c).launches}) == 1


def test_epilogue_is_fused():
    plan = plan_of(4096, 4096, 4096, after=bias_relu)
    assert plan.name.startswith("hopper") and len(plan.launches) == 1 and plan.workspace_bytes == 0


@pytest.mark.parametrize("sizes", [(512, 512, 512), (1024, 1024, 1024), (16, 1024, 8192), (256, 256, 16384)])
def test_small_results_spread_over_the_chip(sizes):
    assert plan_of(*sizes).launches[0].blocks >= 64


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": T.FLOAT}, "no exact FLOAT product"),
        ({"dtype": T.INT8}, "A is computed or cast"),
        ({"before": lambda g, a: g.abs(a).set_data_type(T.HALF)}, "A is computed or cast"),
    ],
)
def test_leaves_some_to_portable(options, reason):
    explanation = declare(256, 256, 256, **options).explain()
    assert explanation.plan.startswith("portable")
    assert any(v.name == "hopper_matmul" and reason in v.reason for v in explanation.verdicts)


def test_copies_no_factor_if_there_is_no_workspace():
    graph = declare(255, 255, 255)
    assert graph.explain().plan.startswith("hopper")
    graph.deselect_workspace_greater_than(0)
    assert graph.explain().plan.startswith("portable")


@pytest.mark.parametrize("short_by", [0, 1, 112])
def test_a_workspace_limit_holds_for_the_steps_together(short_by):
    """Attention needs the most room, and the copies of the matmul's factors need the strictest alignment."""

    def sizes(limit):
        graph = absent_chips.declare("sm_90", backward=True)
        graph.matmul(tensor(graph, (1, 63, 63)), tensor(graph, (1, 63, 63))).set_output(True)
        graph.deselect_workspace_greater_than(limit)
        graph.create_execution_plans([sg.heur_mode.A])
        assert graph.explain().plan == graph.get_plan_name_at_index(0)
        return [graph.get_workspace_size_plan_at_index(n) for n in range(graph.get_execution_plan_count())]

    wanted = sizes(2**40)[0]
    limited = sizes(wanted - short_by)
    assert max(limited) <= wanted - short_by
    assert (limited[0] == wanted) == (short_by == 0)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Config(rows=192), "not a multiple of 128 by 64"),
        (Config(rows=32), "not a multiple of 128 by 64"),
        (Config(stages=5), "bytes of shared memory"),
        (Config(stages=3, pingpong=True), "registers"),
        (Config(warpgroups=1, pingpong=True), "warpgroups is 1"),
        (Config(outboxes=0, deferred=True), "outboxes is 0"),
        (Config(across=True), "cluster is 1"),
        (Config(splits=2), "only an unsplit"),
    ],
)
def test_illegal_config_is_refused(config, reason):
    with pytest.raises(sg.cudnnGraphNotSupportedError, match=reason):
        plan_of(512, 512, 512, config=config)


@pytest.mark.parametrize(("size", "after"), [(256, lambda g, c: c), (4096, bias_relu)], ids=["small", "large"])
def test_compiles_cleanly(size, after):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    plan = plan_of(size, size, size, after=after)
    kernel, compiler = plan.launches[0].kernel, Nvrtc(plan.target.arch)
    binary, log = compiler.compile_with_log(kernel)
    assert resources_of(binary).scratch_bytes == 0
    assert "Performance Loss" not in log  # wgmma was serialised, or setmaxnreg ignored

    # NVRTC 13.0 leaves the unlisted members of `c ? T{a} : T{b}` undefined, which emulation cannot show.
    headers = included_headers(kernel.source, plan.target.arch)
    ptx = run_program(nvrtc, "nvrtc", "PTX", kernel, headers, (*compiler.flags, "--no-cache"))[0].decode()
    coordinates = set(re.findall(r"%r\d+", "".join(re.findall(r"cp\.async\.bulk\.tensor.*?\{(.*?)\}", ptx))))
    assert coordinates and coordinates <= set(re.findall(r"^\s*[a-z][\w.]+\s+(%r\d+),", ptx, re.MULTILINE))
