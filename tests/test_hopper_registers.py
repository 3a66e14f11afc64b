"""The hopper engine refuses just those products that are too wide for ptxas, which emulation cannot show."""

import pytest
import test_hopper_matmul_plans
from support.absent_chips import declare

import sdpa_graph as sg
from sdpa_graph.backends.compilers.nvrtc import Nvrtc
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
