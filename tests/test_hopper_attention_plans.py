"""What the hopper engine makes of attention on a chip that is not here, and what NVRTC makes of its kernels."""

import re

import pytest
from support.absent_chips import declare, tensor
from support.machine_code import disassembly

from sdpa_graph.backends.compilers.nvrtc import Nvrtc
from sdpa_graph.backends.compilers.resources import resources_of
from sdpa_graph.cli.check.cases import BF16, E4M3
from sdpa_graph.engines.hopper.decode_config import DecodeConfig


def plan_of(batch, queries, keys, dim, backward=False, dtype=BF16, kv_heads=8, **options):
    sizes = dict(b=batch, h=32, hk=kv_heads, sq=queries, skv=keys, d=dim)
    options |= {} if backward else {"generate_stats": False}
    return declare("sm_90", backward, **sizes, dtype=dtype, **options)._ranked().best()


def test_a_short_decode_is_one_launch():
    plan = plan_of(1, 1, 4096, 128)
    assert plan.name.startswith("hopper_decode") and len(plan.launches) == 1


def test_one_kernel_decodes_every_batch_and_length():
    plans = [plan_of(batch, 1, keys, 128) for batch in (1, 3, 20, 300) for keys in (500, 7000, 100000)]
    assert len({plan.launches[0].kernel for plan in plans}) == 1


@pytest.mark.parametrize(
    ("queries", "chosen"), [(1, "shares"), (2, "shares"), (8, "hopper_serve"), (500, "hopper_serve")]
)
def test_a_batch_of_long_caches_is_divided_by_its_real_lengths(queries, chosen):
    def lengths(graph, _):
        return {f"seq_len_{side}": tensor(graph, (40, 1, 1, 1), "INT32") for side in ("q", "kv")}

    options = dict(more=lengths, use_padding_mask=True, use_causal_mask_bottom_right=True)
    assert chosen in plan_of(40, queries, 30000, 128, **options).name


@pytest.mark.parametrize(
    ("queries", "d", "dv", "listed"),
    [(1, 576, 512, True), (1, 576, 512, False), (1, 128, 128, False), (500, 128, 128, False)],
)
def test_a_cache_of_millions_of_tokens_keeps_the_fast_kernels(queries, d, dv, listed):
    def keys(graph, _):
        if listed:
            return {"key_indices": tensor(graph, (256, 1, queries, 2048), "INT32")}
        lengths = {f"seq_len_{side}": tensor(graph, (256, 1, 1, 1), "INT32") for side in ("q", "kv")}
        return lengths | dict(use_padding_mask=True, use_causal_mask_bottom_right=True)

    graph = declare("sm_90", b=256, h=128, hk=1, sq=queries, skv=1 << 22, d=d, dv=dv, more=keys)
    assert graph._ranked().best().name.startswith("hopper")


@pytest.mark.parametrize(("backward", "causal"), [(False, True), (False, False), (True, True)])
@pytest.mark.parametrize("kv_heads", [32, 8, 1])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_model_needs_few_kernels_for_all_its_lengths(dim, kv_heads, backward, causal):
    shapes = [(batch, tokens, tokens) for batch in (1, 3, 32) for tokens in (1, 9, 40, 130, 300, 700, 3000, 20000)]
    plans = [plan_of(*shape, dim, backward, kv_heads=kv_heads, use_causal_mask=causal) for shape in shapes]
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 6


@pytest.mark.parametrize(
    ("queries", "dim", "options"),
    [
        (4096, 128, {}),
        (4096, 256, {}),
        (1, 128, {}),
        (4096, 128, {"dtype": E4M3}),
        (4096, 128, {"backward": True}),
        (4096, 64, {"backward": True}),
        (4096, 160, {"backward": True}),
        (4096, 192, {"backward": True, "dv": 128}),
    ],
    ids=["forward", "wide", "decode", "fp8", "backward", "backward_64", "backward_160", "backward_192_128"],
)
def test_compiles_cleanly(queries, dim, options):
    pytest.importorskip("cuda.bindings.nvrtc")
    plan = plan_of(2, queries, 4096, dim, **options)
    kernel = next(launch.kernel for launch in plan.launches if launch.kernel.name.startswith("hopper"))
    binary, log = Nvrtc(plan.target.arch).compile_with_log(kernel)
    assert "Performance Loss" not in log  # wgmma was serialised, or setmaxnreg ignored
    assert resources_of(binary).scratch_bytes <= 64  # a few values outside the main loop


@pytest.mark.parametrize(
    ("d", "dv", "stages"), [(16, 176, 1), (176, 64, 4), (176, 32, 3), (128, 128, 2), (256, 256, 1)]
)
def test_a_decodes_copies_keep_their_cache_policy(d, dv, stages, tmp_path):
    """With a uniform register in a copy's target, ptxas gives the policy an odd register, and the chip traps."""
    pytest.importorskip("cuda.bindings.nvrtc")
    graph = declare("sm_90", sq=1, skv=500, d=d, dv=dv, use_causal_mask=True)
    graph.select_config(DecodeConfig(2, stages).name)
    plan = graph._ranked().best()
    code = disassembly(Nvrtc(plan.target.arch).compile(plan.launches[0].kernel), "sm_90", tmp_path)
    copies = re.findall(r"LDGSTS\S* \[(.*?)\], desc\[UR(\d+)\]", code)
    assert copies and all("UR" not in target and int(policy) % 2 == 0 for target, policy in copies)


def test_the_widest_heads_take_every_costly_option_at_once():
    def options(graph, _):
        seeds = (tensor(graph, (1, 1, 1, 1), "INT64") for _ in range(2))
        return dict(bias=tensor(graph, (1, 1, 300, 300), "FLOAT"), dropout=(0.1, *seeds))

    plan = plan_of(2, 300, 300, 256, more=options, score_mod=lambda graph, score: graph.tanh(score))
    assert plan.name.startswith("hopper_fwd")


@pytest.mark.parametrize(("tokens", "kv_heads", "transposed"), [(1024, 32, False), (1024, 4, True), (8192, 32, True)])
def test_an_fp8_v_is_transposed_beforehand_where_many_queries_read_it(tokens, kv_heads, transposed):
    assert ("transposedv" in plan_of(4, tokens, tokens, 256, dtype=E4M3, kv_heads=kv_heads).name) == transposed


@pytest.mark.parametrize(("keys", "short"), [(65536, True), (65537, False)])
def test_a_short_carry_serves_only_the_lengths_that_it_keeps_right(keys, short):
    assert ("shortcarry" in plan_of(2, 4096, keys, 256, dtype=E4M3).name) == short


@pytest.mark.parametrize(("heads", "split"), [(9, True), (16, False), (33, False)])
def test_a_tail_is_split_where_it_would_leave_most_multiprocessors_idle(heads, split):
    graph = declare("sm_90", b=1, h=heads, hk=heads, sq=2048, skv=2048, d=128)
    assert ("tailsplits" in graph._ranked().best().name) == split


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "dim", "warpgroups"), [(E4M3, 128, "[23]"), (BF16, 64, "[34]"), (BF16, 128, "2")])
def test_a_long_forward_stays_fast_with_no_workspace(dtype, dim, warpgroups, causal):
    graph = declare("sm_90", b=2, h=32, hk=8, sq=8192, skv=8192, d=dim, dtype=dtype, use_causal_mask=causal)
    graph.deselect_workspace_greater_than(0)
    assert re.match(f"hopper_fwd_warpgroups{warpgroups}_", graph._ranked().best().name)


@pytest.mark.parametrize(("batch", "ordered"), [(1, False), (16, True)])
def test_only_a_large_backward_adds_to_dq_in_order(batch, ordered):
    assert ("ordered" in plan_of(batch, 1024, 1024, 128, backward=True, kv_heads=32).name) == ordered


def test_the_backward_workspace_does_not_round_a_sequence_up_to_whole_tiles():
    exact = 64 * 32 * 197 * (64 + 1) * 4  # dQ and the deltas, in fp32
    assert exact <= plan_of(64, 197, 197, 64, backward=True).workspace_bytes <= 1.1 * exact
