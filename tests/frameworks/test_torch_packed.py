"""The packed and paged calls, and cuDNN's operator, against one sequence at a time."""

from functools import partial
from itertools import accumulate, pairwise

import pytest

torch = pytest.importorskip("torch")

from plain_torch import TOLERANCES, assert_agree, assert_close, plain_attention, randn  # noqa: E402

import sdpa_graph as cudnn  # noqa: E402
from sdpa_graph.torch import paged_attention, varlen_attention  # noqa: E402

QUERIES, KEYS = [33, 0, 1, 140, 9], [70, 4, 130, 140, 0]


def bounds_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def one_at_a_time(q, k, v, queries=QUERIES, keys=KEYS, **options):
    """(output, lse) of packed (tokens, heads, features). Tokens past the last sequence see nothing."""
    outputs, lses = [], []
    for rows, columns in zip(pairwise([0, *accumulate(queries)]), pairwise([0, *accumulate(keys)]), strict=True):
        own = q[slice(*rows)], k[slice(*columns)], v[slice(*columns)]
        output, lse = plain_attention(*(x.transpose(0, 1)[None] for x in own), **options)
        outputs.append(output[0].transpose(0, 1))
        lses.append(lse[0])
    spare, pad = len(q) - sum(queries), torch.nn.functional.pad
    return pad(torch.cat(outputs), (0, 0, 0, 0, 0, spare)), pad(torch.cat(lses, 1), (0, spare), value=-torch.inf)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "window_size": (17, 0), "softcap": 2.0, "alibi": True}], ids=len
)
def test_varlen(device, options):
    bounds = bounds_of(QUERIES, device), bounds_of(KEYS, device), 150, 150
    plain = {key.replace("causal", "is_causal"): value for key, value in options.items()}
    assert_agree(
        lambda q, kv: varlen_attention(q, *kv.unbind(1), *bounds, **options),
        lambda q, kv: one_at_a_time(q, *kv.unbind(1), bottom_right=True, **plain)[0],
        *randn(device, (sum(QUERIES) + 5, 4, 64), (sum(KEYS) + 3, 2, 2, 64)),
    )


def test_varlen_with_sinks_and_the_log_sum_exp(device):
    bounds = bounds_of(QUERIES, device)
    assert_agree(
        lambda qkv, sinks: varlen_attention(*qkv, bounds, bounds, 140, 140, sinks=sinks, return_lse=True),
        lambda qkv, sinks: one_at_a_time(*qkv, keys=QUERIES, sinks=sinks),
        *randn(device, (3, sum(QUERIES) + 2, 2, 64), (2,)),
    )


@pytest.mark.parametrize(("queries", "keys"), [([], []), ([0, 0], [0, 3]), ([2, 1], [0, 0])], ids=str)
def test_varlen_with_nothing_to_attend_to(device, queries, keys):
    q, k = (x.requires_grad_() for x in randn(device, (sum(queries), 2, 64), (sum(keys), 2, 64)))
    output = varlen_attention(q, k, k, bounds_of(queries, device), bounds_of(keys, device), 2, max([0, *keys]))
    output.sum().backward()
    assert output.shape == q.shape and not output.any() and not q.grad.any() and not k.grad.any()


def test_varlen_stays_inside_its_tensors_whatever_the_bounds(device):
    (x,) = randn(device, (20, 2, 64))
    wild, tame = (torch.tensor(bounds, device=device) for bounds in ([-4, 8, 2**40], [0, 8, 20]))
    assert torch.equal(varlen_attention(x, x, x, wild, wild, 12, 12), varlen_attention(x, x, x, tame, tame, 12, 12))


@pytest.mark.parametrize(("tokens", "page"), [(1, 16), (3, 48)])
def test_paged(device, tokens, page):
    lengths, width = torch.tensor([3 * page, 5, page + 1]), 3
    q, k, v, sinks = randn(device, (3, tokens, 4, 64), (11, page, 2, 64), (11, page, 2, 64), (4,))
    table = torch.randperm(11)[:9].view(3, width)
    options = {"sinks": sinks, "window_size": (40, -1)}
    got = paged_attention(q, k, v, lengths.to(device), table.to(device), causal=True, return_lse=True, **options)
    dense = (x.cpu().double().transpose(1, 2) for x in (q, k[table].flatten(1, 2), v[table].flatten(1, 2)))
    options["sinks"] = sinks.cpu().double()
    want = plain_attention(*dense, is_causal=True, bottom_right=True, key_lengths=lengths, **options)
    assert_close(got[0], want[0].transpose(1, 2), TOLERANCES[q.dtype])
    assert_close(got[1], want[1], TOLERANCES[q.dtype])


def test_bad_packed_and_paged_calls():
    x, bounds = torch.zeros(6, 2, 8), torch.tensor([0, 2, 6])
    with pytest.raises(RuntimeError, match=r"cu_seqlens_k is torch.int64 \[2\]"):
        varlen_attention(x, x, x, bounds, bounds[:2], 4, 4)
    with pytest.raises(RuntimeError, match=r"\(tokens, heads, features\)"):
        varlen_attention(x[None], x, x, bounds, bounds, 4, 4)
    with pytest.raises(ValueError, match="from 0 to 3"):
        varlen_attention(x, x, x, bounds, bounds, 3, 4)
    for longest, error in ((4.0, TypeError), (None, TypeError), (-1, ValueError)):
        with pytest.raises(error, match="max_seqlen_k"):
            varlen_attention(x, x, x, bounds, bounds, 4, longest)
    pool, lengths, table = x[None].requires_grad_(), torch.tensor([4]), torch.tensor([[0]])
    with pytest.raises(RuntimeError, match="block_table"):
        paged_attention(pool, pool, pool, lengths, table[0])
    with pytest.raises(RuntimeError, match="no gradient"):
        paged_attention(pool, pool, pool, lengths, table).sum().backward()
    assert not paged_attention(pool, pool[:0], pool[:0], lengths * 0, table[:, :0]).any()
    assert paged_attention(pool[:0], pool, pool, lengths[:0], table[:0]).shape == (0, 6, 2, 8)


def column(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device).view(-1, 1, 1, 1)


def test_cudnns_operator(device):
    from sdpa_graph.experimental.ops.sdpa import scaled_dot_product_attention

    assert cudnn.experimental.ops.scaled_dot_product_attention is scaled_dot_product_attention
    call = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True, diagonal_alignment=1, left_bound=8)
    lengths = column([30, 11], device), column([50, 20], device)
    plain = partial(plain_attention, is_causal=True, bottom_right=True, window_size=(7, -1))
    assert_agree(
        partial(call, seq_len_q=lengths[0], seq_len_kv=lengths[1]),
        lambda *x: plain(*x, query_lengths=lengths[0], key_lengths=lengths[1])[0],
        *randn(device, (2, 4, 30, 64), (2, 2, 50, 64), (2, 2, 50, 64)),
    )


@pytest.mark.parametrize("with_lengths", [False, True])
def test_cudnns_operator_with_ragged_offsets(device, with_lengths):
    options = {
        "cumulative_seq_len_q": column(bounds_of(QUERIES, device) * 4 * 64, device),
        "cumulative_seq_len_kv": column(bounds_of(KEYS, device) * 2 * 64, device),
    }
    if with_lengths:
        options |= {"seq_len_q": column(QUERIES, device), "seq_len_kv": column(KEYS, device)}
    call = partial(cudnn.experimental.ops.scaled_dot_product_attention, enable_gqa=True, **options)
    assert_agree(
        lambda *x: call(*(t.transpose(1, 2) for t in x)).transpose(1, 2).flatten(0, 1),
        lambda *x: one_at_a_time(*(t.flatten(0, 1) for t in x))[0],
        *randn(device, (5, 140, 4, 64), (5, 140, 2, 64), (5, 140, 2, 64)),
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"attn_mask": torch.zeros(5, 5)}, NotImplementedError),
        ({"dropout_p": 0.1}, NotImplementedError),
        ({"enable_gqa": False}, ValueError),
        ({"diagonal_alignment": 2}, ValueError),
        ({"left_bound": 0}, RuntimeError),
        ({"left_bound": 2.5}, TypeError),
        ({"seq_len_q": [5]}, TypeError),
        ({"cumulative_seq_len_kv": [0, 80]}, TypeError),
        ({"cumulative_seq_len_q": column([0, 160], "cpu")}, ValueError),
    ],
)
def test_what_cudnns_operator_refuses(options, error):
    q, k = torch.zeros(1, 4, 5, 8), torch.zeros(1, 2, 5, 8)
    with pytest.raises(error):
        cudnn.experimental.ops.scaled_dot_product_attention(q, k, k, **{"enable_gqa": True} | options)
