"""What ptxas does with the hopper engine's registers, which emulation cannot show."""

import pytest
import test_hopper_matmul_plans
from support.absent_chips import declare
from support.machine_code import compiled, disassembly, sources_of_left_operands

import sdpa_graph as sg
from sdpa_graph.backends.compilers.nvrtc import Nvrtc
from sdpa_graph.engines.hopper.backward_config import BackwardConfig
from sdpa_graph.engines.hopper.forward_config import ForwardConfig
from sdpa_graph.engines.hopper.matmul_config import MatmulConfig


def forward(warpgroups, width):
    graph = declare("sm_90", dv=width)
    graph.select_config(ForwardConfig(warpgroups, keys=16).name)
    return graph._ranked().best()


def matmul(warpgroups, width):
    return test_hopper_matmul_plans.plan_of(
        512, 512, 512, config=MatmulConfig(warpgroups, 64 * warpgroups, width, 2, 0)
    )


@pytest.mark.parametrize(
    ("plan_of", "warpgroups", "widest", "too_wide"),
    [(forward, 3, 192, 200), (forward, 4, 128, 136), (matmul, 3, 192, 208)],
)
def test_the_widest_legal_product_compiles(plan_of, warpgroups, widest, too_wide):
    with pytest.raises(sg.cudnnGraphNotSupportedError, match=f"a product of {too_wide} columns needs"):
        plan_of(warpgroups, too_wide)
    pytest.importorskip("cuda.bindings.nvrtc")
    plan = plan_of(warpgroups, widest)
    Nvrtc(plan.target.arch).compile_with_log(plan.launches[0].kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "dim"),
    [
        (BackwardConfig(passes=2, held_for_dp=1), 64),
        (BackwardConfig(passes=3, stream=32, held_for_scores=2, held_for_dp=2), 32),
        (BackwardConfig(held_for_scores=4), 64),
        (BackwardConfig(held_for_scores=1, ordered=False), 128),
        (ForwardConfig(keys=64, held=4), 64),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_held_rows_keep_their_registers(config, dim, tmp_path):
    """Where two products had one shape, ptxas 13.0 rounded P or dS into the registers that the other still needed."""
    graph = declare("sm_90", isinstance(config, BackwardConfig), sq=700, skv=600, d=dim)
    graph.select_config(config.name)
    kernels = [launch.kernel for launch in graph._ranked().best().launches if config.family in launch.kernel.name]
    for kernel in kernels:
        sources = sources_of_left_operands(disassembly(compiled(kernel, "sm_90"), "sm_90", tmp_path))
        assert {"LDSM"} in sources and {"LDSM", "F2FP"} not in sources
    assert kernels
