"""The hopper engine's attention kernels under configs that small problems would not get, several items to a block."""

import numpy as np
import pytest
from support.harness import built, check_backward, check_forward, forward_call
from support.places import HOPPER

from sdpa_graph.cli.check.cases import BF16, E4M3, E5M2, Case
from sdpa_graph.engines.hopper.backward_config import BackwardConfig
from sdpa_graph.engines.hopper.decode import DecodeConfig
from sdpa_graph.engines.hopper.forward_config import ForwardConfig
from sdpa_graph.engines.hopper.serve_config import ServeConfig

pytestmark = [
    pytest.mark.places(where=lambda place: place.engine == "hopper"),
    pytest.mark.emulated(HOPPER),
    pytest.mark.slow,
]

CAUSAL = Case(b=2, h=3, sq=400, skv=430, d=32, right=0, bottom_right=True)
PADDED = CAUSAL.but(lens_q=(400, 70), lens_kv=(430, 20))
UNSEEN = Case(h=1, sq=150, skv=430, right=0, spoil_unseen=True)
PAGED = Case(h=6, hk=2, sq=3, skv=640, d=48, dv=32, page=32, lens_q=(3, 1), lens_kv=(601, 0), sink=True, dropout=0.25)
EVEN = Case(b=3, h=6, hk=2, sq=100, skv=230, d=32)
LONG_FP8 = Case(b=1, h=2, sq=70, skv=1150, d=32, dtype=E4M3, right=0, bottom_right=True)
STEP = Case(
    b=5, h=4, hk=1, sq=70, skv=1500, d=40, page=12, ragged=True, right=0, bottom_right=True, spoil_unseen=True
).but(lens_q=(1, 70, 0, 2, 1), lens_kv=(1500, 1100, 0, 90, 0))
# Among a few blocks: idle slots, a sequence with no keys, and one that is cut many times.
SHARES = DecodeConfig(2, shares=5, opening=3)
DECODES = STEP.but(b=70, sq=3, hk=2, d=48, page=16, sink=True, lens_q=(3, *[0] * 36, *[1, 2, 0] * 11)).but(
    lens_kv=(1500, *[0] * 37, *range(3, 99, 3))
)

FORWARD = {
    "serves_chunks_and_decodes": (ServeConfig(2, keys=64), STEP.but(page=48, left=1200, sink=True)),
    "serves_gathered_rows": (ServeConfig(2, keys=64, gathers=True), STEP.but(left=1200)),
    "serves_an_fp8_cache": (ServeConfig(2, keys=32, stored_stages=3), STEP.but(d=48, dtype=BF16, cache_dtype=E4M3)),
    "serves_in_fp8": (ServeConfig(1, keys=64, stored_stages=2, gathers=True), STEP.but(d=32, dtype=E4M3, ragged=())),
    "skips_and_swaps_rows": (ForwardConfig(4, keys=64, stages=3, pingpong=False), PADDED),
    "skips_in_turn": (ForwardConfig(2, keys=32, bias_stages=1), CAUSAL.but(bias="qk", skv=432, left=150)),
    "plain_tiles_inside_a_window": (
        ForwardConfig(2, keys=32),
        PADDED.but(left=230, lens_q=(333, 70), lens_kv=(430, 200)),
    ),
    "splits_a_tail": (ForwardConfig(2, keys=32, pack=3, tail_splits=3), EVEN.but(sink=True, score_outputs=True)),
    "splits_a_tail_among_more_blocks_than_it_has_tiles": (
        ForwardConfig(3, tail_splits=4),
        EVEN.but(b=1, h=1, hk=1, sq=100),
    ),
    "fp8_splits_a_tail": (
        ForwardConfig(2, keys=64, tail_splits=2, transposed_v=True),
        EVEN.but(dtype=E4M3, skv=1300, h=2, hk=1, b=1, sq=600),
    ),
    "fp8_in_96_keys": (ForwardConfig(3, keys=96), CAUSAL.but(dtype=E4M3, d=64)),
    "claims_items": (ForwardConfig(2, keys=64, q_stages=2, dynamic=True), PADDED.but(right=None, bottom_right=False)),
    "refills_q_once_it_is_held": (ForwardConfig(2, keys=64, held=3), PADDED.but(d=40)),
    "splits_pages": (ForwardConfig(1, keys=64, pack=3, splits=5), PAGED),
    "zeroes_amaxes_before_a_merge": (ForwardConfig(1, splits=3), Case(b=1, h=1, sq=1, skv=300, dtype=E4M3)),
    "decodes_in_a_cluster": (DecodeConfig(2, stages=3, blocks=3), PAGED),
    "decodes_in_several_clusters": (DecodeConfig(2, stages=2, blocks=2, splits=3), PAGED.but(score_outputs=True)),
    "decodes_with_idle_blocks": (DecodeConfig(1, blocks=8), Case(h=2, sq=1, skv=40, d=16)),
    "decodes_a_head_in_two_columns": (DecodeConfig(2, blocks=2), PAGED.but(h=14, bias="qk", alibi=True, right=0)),
    "decodes_past_one_lookup": (DecodeConfig(1, stages=3), PAGED.but(page=16)),
    "decodes_pages_of_one": (DecodeConfig(2, stages=4), PAGED.but(page=1, d=80)),
    "decodes_pages_of_twenty": (DecodeConfig(3), PAGED.but(page=20, lens_kv=(601, 7))),
    "decodes_half_a_step": (DecodeConfig(2), PAGED.but(d=40, dv=24)),
    "decodes_in_shares": (SHARES, DECODES),
    "decodes_an_fp8_cache_in_shares": (SHARES, DECODES.but(ragged=(), dtype=BF16, cache_dtype=E4M3, h=14, left=500)),
    "decodes_an_fp8_cache_in_a_cluster": (DecodeConfig(2, blocks=2), PAGED.but(cache_dtype=E5M2, dv=16)),
    "padding_keeps_to_the_plain_loop": (ForwardConfig(2), CAUSAL.but(b=1, sq=530, skv=600)),
    "fp8_flushes_in_a_run_of_whole_tiles": (ForwardConfig(3, keys=64), LONG_FP8.but(out_dtype=BF16)),
    "fp8_with_a_negative_scale_has_no_such_runs": (ForwardConfig(3, keys=64), LONG_FP8.but(scale=-0.2)),
    "fp8_carries_part_of_o_in_the_workspace": (ForwardConfig(2, keys=64, lean=True), LONG_FP8.but(dv=256)),
    "fp8_carries_o_in_16_bits": (ForwardConfig(2, keys=64, short_carry=True), LONG_FP8.but(skv=1700, out_dtype=BF16)),
    "fp8_transposes_v_beforehand": (
        ForwardConfig(2, keys=96, stages=3, dynamic=True, transposed_v=True),
        LONG_FP8.but(b=2, h=4, hk=2, dv=48, left=700, spoil_unseen=True),
    ),
    "fp8_transposes_v_for_queries_that_see_nothing": (
        ForwardConfig(1, splits=2, transposed_v=True),
        LONG_FP8.but(sq=300, skv=140),
    ),
    "fp8_leaves_in_the_middle_of_a_segment": (
        ForwardConfig(4, keys=64, pingpong=False),
        LONG_FP8.but(sq=256, lens_q=(256,)),
    ),
    "decodes_in_a_window": (DecodeConfig(4, stages=2, blocks=1), PAGED.but(left=500, right=0, bottom_right=True)),
}
BACKWARD = {
    "window_over_heads": (BackwardConfig(), CAUSAL.but(h=4, hk=2, d=64, left=130, deterministic=True)),
    "narrow_second_piece": (BackwardConfig(held_for_scores=2, held_for_dp=1), PADDED.but(d=80, lens_q=(333, 70))),
    "holds_rows_over_many_steps": (BackwardConfig(passes=2, held_for_scores=1, held_for_dp=3), CAUSAL.but(d=64)),
    "empty_second_piece": (BackwardConfig(stream=128), PADDED.but(right=None, bottom_right=False)),
    "three_passes_whole": (BackwardConfig(passes=3), PADDED.but(h=4, hk=2, sq=150, lens_q=(150, 70))),
    "parts_of_one_head": (BackwardConfig(head_parts=2, token_parts=2), PADDED.but(h=2, hk=1, d=64)),
    "keys_behind_a_window": (BackwardConfig(), UNSEEN.but(left=70, bottom_right=True)),
    "keys_past_the_diagonal": (BackwardConfig(passes=2), UNSEEN.but(lens_q=(150, 70), lens_kv=(430, 90), bias="qk")),
    "heads_with_their_own_blocks": (BackwardConfig(passes=2), UNSEEN.but(h=4, hk=1, right=None, block_mask=True)),
    "bias_in_one_stage": (BackwardConfig(staged_bias=True), CAUSAL.but(b=1, h=2, sq=200, skv=264, d=128, bias="qk")),
    "in_any_order": (BackwardConfig(stream=128, ordered=False), PADDED.but(ragged=True)),
    "in_loose_order": (BackwardConfig(loose=True), PADDED.but(h=2, hk=1, d=64)),
    "in_tiers": (
        BackwardConfig(loose=True),
        CAUSAL.but(h=2, hk=1, d=64, sq=130, skv=4200, lens_q=(130, 70), lens_kv=(4200, 700)),
    ),
    "fp8_widens_its_factors": (BackwardConfig(), PADDED.but(h=2, hk=1, d=80, dv=48, dtype=E4M3, do_dtype=E5M2)),
    "fp8_shares_dq_by_rows": (BackwardConfig(stream=128, ordered=False), PADDED.but(h=1, dtype=E4M3)),
    "fp8_in_three_passes": (BackwardConfig(passes=3), CAUSAL.but(b=1, h=2, dtype=E4M3, out_dtype=BF16)),
    "fp8_in_two_passes": (
        BackwardConfig(passes=2, token_parts=2),
        UNSEEN.but(d=32, dtype=E5M2, do_dtype=E4M3, out_dtype=BF16),
    ),
}


@pytest.mark.parametrize("name", FORWARD)
def test_forward(name, place):
    config, case = FORWARD[name]
    check_forward(case, place, config.name)


@pytest.mark.parametrize("name", BACKWARD)
def test_backward(name, place):
    config, case = BACKWARD[name]
    check_backward(case, place, config.name)


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-25, 300.0])
def test_fp8_stats_are_divided_by_any_scale(scale, place):
    """The tensor cores subtract Stats from Q K^T before it is scaled. The first 50 queries see nothing.

    Q and K are small integers. FP8's short sums would otherwise move a huge score by nearly 1, against exact Stats.
    """
    case = Case(b=1, h=1, sq=150, skv=100, d=64, dtype=E4M3, out_dtype=BF16, right=0, bottom_right=True, scale=scale)
    random = np.random.default_rng(0)
    queries, keys = (random.integers(-2, 3, case.dim(name)).astype(float) for name in "qk")
    check_backward(case, place, BackwardConfig().name, q=queries, k=keys)


@pytest.mark.parametrize(
    "changes",
    [{}, {"sink": True}, {"right": 90}, {"right": None}, {"bottom_right": True}, {"lens_q": (70,), "lens_kv": (0,)}],
    ids=["causal", "sink", "wider", "unmasked", "bottom_right", "no_keys"],
)
def test_amax_s_is_right_though_the_reference_lags(changes, place):
    """Key 60 is the strongest, but within the slack of the first tile's maximum."""
    case = Case(b=1, h=1, sq=70, skv=160, d=16, dtype=E4M3, right=0, scale=1.0).but(**changes)
    queries, keys = np.zeros(case.dim("q")), np.zeros(case.dim("k"))
    queries[..., 0], keys[:, :, 60, 0] = 1, 2
    check_forward(case, place, ForwardConfig(1, keys=32).name, q=queries, k=keys)


@pytest.mark.parametrize(
    "config", [ForwardConfig(2, keys=64, q_stages=2, pack=7), ServeConfig(2, keys=64)], ids=lambda c: c.family
)
def test_rows_that_a_pack_leaves_over_change_no_other_row(config, place):
    """7 heads fill 63 of 64 rows. Each run follows one that leaves other numbers in shared memory."""
    lengths = dict(lens_q=(200, 90), lens_kv=(700, 500))
    case = Case(h=7, hk=1, sq=200, skv=700, d=64, right=0, bottom_right=True, **lengths)
    call = check_forward(case, place, config.name)
    first = call.read("o")
    for spread in (0.01, 30.0) if place.is_gpu else ():
        built(forward_call(case.but(h=8, spread=spread), place), ForwardConfig(2, keys=64, q_stages=2).name).execute()
        np.testing.assert_array_equal(call.execute().read("o"), first)


@pytest.mark.parametrize("rise", [-40.0, 0.5, 3.0, 200.0], ids=["falling", "within_slack", "past_slack", "overflowing"])
def test_scores_that_change_from_tile_to_tile(rise, place):
    """The softmax tries each tile against a maximum that lags, and `score_max` must be the true one all the same."""
    case = Case(b=1, h=1, sq=20, skv=256, d=16, dtype=BF16, scale=1.0, score_outputs=True)
    keys = np.zeros((1, 1, 256, 16))
    keys[..., 0], keys[..., 1] = np.arange(256) // 32 * rise, np.arange(256) % 7 / 8
    for outputs in (True, False):
        check_forward(case.but(score_outputs=outputs), place, ForwardConfig(1, keys=32, early=4).name, q=1.0, k=keys)


@pytest.mark.parametrize("early", [0, 3, 6, 8])
def test_a_key_that_would_overflow_is_noticed_anywhere_in_a_tile(early, place):
    """Weights are checked in groups, and `early` may end inside one. Head n has its strong key at 32 + n."""
    case = Case(b=1, h=32, sq=9, skv=96, d=16, dtype=BF16, scale=1.0)
    keys = np.zeros(case.dim("k"))
    keys[0, np.arange(32), 32 + np.arange(32), 0] = 200
    check_forward(case, place, ForwardConfig(1, keys=32, early=early).name, q=1.0, k=keys)


@pytest.mark.parametrize("rise", [-400.0, -9.0, 0.0, 9.0], ids=["plunging", "falling", "level", "rising"])
@pytest.mark.parametrize("short_carry", [False, True])
def test_fp8_scores_that_change_from_flush_to_flush(short_carry, rise, place):
    """The reference falls where a flush is followed by faint keys. Keys 1,100 on are as strong as the first ones."""
    case = Case(b=1, h=1, sq=20, skv=1700, d=16, dtype=E4M3, out_dtype=BF16, scale=1.0, score_outputs=True)
    queries, keys, at = np.zeros(case.dim("q")), np.zeros(case.dim("k")), np.arange(case.skv)
    queries[:, :, ::2, 0], queries[..., 1] = 1, 1
    keys[..., 0], keys[..., 1] = np.where((at < 1100) | (at >= 1200), at // 500 * rise / 4, 0), at % 7 / 8
    check_forward(
        case.but(scale=4.0), place, ForwardConfig(1, keys=64, short_carry=short_carry).name, q=queries, k=keys
    )
