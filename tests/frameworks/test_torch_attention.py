"""The torch function's values and errors, against torch's own function and plain formulas."""

import inspect
import random
import subprocess
import sys
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from plain_torch import TOLERANCES, assert_agree, assert_close, plain_attention, randn  # noqa: E402
from torch.nn.attention import SDPBackend, bias, sdpa_kernel  # noqa: E402

from sdpa_graph.torch import scaled_dot_product_attention as ours  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention


def test_importing_the_package_imports_no_framework():
    program = "import sys, sdpa_graph; assert not {'torch', 'jax', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_signature_begins_with_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = list(inspect.signature(ours).parameters.values())
    wanted = [(x.name, x.default_value if x.has_default_value() else inspect.Parameter.empty) for x in schema]
    assert [(x.name, x.default) for x in parameters[: len(schema)]] == wanted
    assert {x.kind for x in parameters[len(schema) :]} == {inspect.Parameter.KEYWORD_ONLY}


def stored(draw, x):
    """The same values in another layout."""
    kind = draw.choice(["plain", "plain", "token-major", "token-major", "slice", "transposed", "unaligned"])
    if kind == "token-major" and x.dim() > 2:
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if kind == "slice":
        return torch.cat([x, x], -1)[..., x.shape[-1] :]
    if kind == "transposed" and draw.random() < 0.3:
        return x.mT.contiguous().mT
    if kind == "unaligned" and draw.random() < 0.3:
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    return x


@pytest.mark.parametrize("seed", range(48))
def test_drawn_arguments_agree_with_torch(device, seed):
    draw = random.Random(seed)
    dtype = draw.choice(list(TOLERANCES))
    outer = [draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 1, 2, 2, 2, 3]))]
    queries, keys = (draw.choice([1, 7, 64, 130]) for _ in range(2))
    features, values = draw.choice([(64, 64), (64, 64), (64, 64), (20, 8)])
    options = {"scale": draw.choice([None, 0.3, -0.1]), "enable_gqa": bool(outer) and draw.random() < 0.5}

    def some_of(dims):
        return [n if draw.random() < 0.75 else 1 for n in dims][draw.choice([0, 0, 0, 1]) :]

    leading = [outer, some_of(outer), some_of(outer)]
    if options["enable_gqa"]:
        leading = [[*outer[:-1], 4], *([*some_of(outer[:-1]), draw.choice([1, 2, 4])] for _ in range(2))]
    elif draw.random() < 0.3:
        leading = [leading[1], outer, leading[2]]
    ends = (queries, features), (keys, features), (keys, values)
    shapes = [(*first, *last) for first, last in zip(leading, ends, strict=True)]
    tensors = [stored(draw, x) for x in randn(device, *shapes, dtype=dtype)]

    mask_shape = some_of([*max(leading[0], outer, key=lambda x: (len(x), x)), queries, keys])[draw.choice([0, 0, 1]) :]
    kind, keep = draw.choice(["none", "causal", "bool", "float"]), None
    options["is_causal"] = kind == "causal"
    if kind == "float":
        if dtype != torch.float32:  # a row's constant has a gradient of 0, against which 16-bit rounding has no scale
            mask_shape = [*mask_shape[:-1], keys]
        tensors += randn(device, mask_shape, dtype=draw.choice([dtype, torch.float32]))
    if kind == "bool":
        keep = torch.rand(mask_shape) < 0.7

    def call(function, *x):
        return function(*x, **options, **({} if keep is None else {"attn_mask": keep.to(x[0].device)}))

    with sdpa_kernel(SDPBackend.MATH):
        assert_agree(partial(call, ours), partial(call, theirs), *tensors)


EXTRAS = {
    "window": {"window_size": (9, 3)},
    "causal_window_bottom_right": {"is_causal": True, "window_size": (20, -1), "bottom_right": True},
    "alibi": {"alibi": True, "is_causal": True, "bottom_right": True},
    "softcap": {"softcap": 1.5, "scale": 0.4},
    "lengths": {"query_lengths": [70, 0, 31], "key_lengths": [5, 90, 0], "is_causal": True, "bottom_right": True},
    "key_lengths": {"key_lengths": [1, 90, 40]},
}


@pytest.mark.parametrize("name", EXTRAS)
def test_extras(device, name):
    options = {key: torch.tensor(x, device=device) if isinstance(x, list) else x for key, x in EXTRAS[name].items()}
    tensors = randn(device, (3, 4, 70, 64), (3, 2, 90, 64), (3, 2, 90, 64))
    assert_agree(partial(ours, enable_gqa=True, **options), lambda *x: plain_attention(*x, **options)[0], *tensors)


@pytest.mark.parametrize("window", [(sys.maxsize, -1), (sys.maxsize, sys.maxsize), (2**70, 2**70)], ids=str)
def test_a_window_wider_than_the_sequence_hides_nothing(device, window):
    tensors = randn(device, (1, 2, 70, 64), (1, 2, 9, 64), (1, 2, 9, 64))
    assert_agree(partial(ours, window_size=window, bottom_right=True), lambda *x: plain_attention(*x)[0], *tensors)


@pytest.mark.parametrize("results", [slice(None), slice(1, None)], ids=["both", "lse_alone"])
def test_the_log_sum_exp_sinks_and_mask_are_differentiable_together(device, results):
    options = {"is_causal": True, "softcap": 3.0, "query_lengths": torch.tensor([40, 17], device=device)}

    def call(function, q, k, v, mask, sinks):
        made = function(q, k, v, mask, sinks=sinks, **options)[results]
        return (made[0].to(q.dtype) + v.sum() * 0, *made[1:])

    tensors = randn(device, (2, 2, 40, 64), (2, 2, 56, 64), (2, 2, 56, 64), (2, 40, 56), (2,))
    assert_agree(partial(call, partial(ours, return_lse=True)), partial(call, plain_attention), *tensors)


def test_a_row_with_no_key_gives_zeros_as_in_torch(device):
    keep = torch.ones(9, 9, dtype=torch.bool).tril(-1)
    with sdpa_kernel(SDPBackend.MATH):
        calls = (partial(ours, attn_mask=keep.to(device)), partial(theirs, attn_mask=keep))
        assert_agree(*calls, *randn(device, *[(1, 2, 9, 64)] * 3))


@pytest.mark.parametrize("name", ["causal_lower_right", "causal_upper_left"])
def test_torchs_causal_biases(device, name):
    mask = getattr(bias, name)(5, 12)
    tensors = randn(device, (1, 2, 5, 64), (1, 2, 12, 64), (1, 2, 12, 64))
    assert_agree(partial(ours, attn_mask=mask), partial(theirs, attn_mask=mask), *tensors)


def test_dropout_follows_torchs_generator_in_both_directions(device):
    q, k, v = randn(device, (2, 2, 48, 64), (2, 2, 64, 64), (2, 2, 64, 64))

    def seeded(seed, *x):
        torch.manual_seed(seed)
        return ours(*x, dropout_p=0.25)

    eye = torch.eye(64).to(v).expand_as(v)
    kept = (seeded(1, q * 0, k, eye) != 0).cpu()
    assert 0.72 < kept.double().mean() < 0.78
    assert_agree(partial(seeded, 1), lambda *x: plain_attention(*x, weights=kept.double() / 0.75)[0], q, k, v)
    assert not torch.equal(seeded(1, q, k, v), ours(q, k, v, dropout_p=0.25))
    assert not torch.equal(seeded(1, q, k, v), seeded(2, q, k, v))
    assert_agree(partial(ours, dropout_p=1), partial(theirs, dropout_p=1), q, k, v)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "features", "values"])
def test_empty_dims(device, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 5, "features": 64, "values": 64} | {empty: 0}
    b, h, queries, keys, features, values = sizes.values()
    tensors = randn(device, (b, h, queries, features), (b, h, keys, features), (b, h, keys, values), (queries, keys))
    assert_agree(ours, lambda *x: plain_attention(*x, scale=0.125)[0] if h else theirs(*x), *tensors)


def test_with_no_keys_the_log_sum_exp_is_the_sink(device):
    q, k, sinks = randn(device, (1, 2, 3, 64), (1, 2, 0, 64), (2,))
    _, lse = ours(q, k, k, sinks=sinks, return_lse=True)
    assert_close(lse, sinks.view(1, 2, 1).expand(1, 2, 3), 1e-6)


X = torch.zeros(2, 4, 5, 8)
REJECTED = {
    "an_array": {"query": X.numpy()},
    "a_mask_that_is_a_list": {"attn_mask": [[True]]},
    "one_dim": {"query": X[0, 0, 0]},
    "mixed_types": {"key": X.half()},
    "integers": dict.fromkeys(("query", "key", "value"), X.long()),
    "fp8": dict.fromkeys(("query", "key", "value"), X.to(torch.float8_e4m3fn)),
    "two_devices": {"key": X.to("meta")},
    "features": {"key": X[..., :7]},
    "value_length": {"value": X[:, :, :4]},
    "batch": {"key": torch.zeros(3, 4, 5, 8)},
    "heads_without_gqa": {"key": X[:, :2], "value": X[:, :2]},
    "heads_that_do_not_divide": {"key": X[:, :3], "value": X[:, :3], "enable_gqa": True},
    "gqa_with_no_heads": {"query": X[0, 0], "key": X[0, 0], "value": X[0, 0], "enable_gqa": True},
    "mask_shape": {"attn_mask": torch.zeros(5, 4)},
    "mask_rank": {"attn_mask": torch.zeros(1, 2, 4, 5, 5)},
    "mask_of_integers": {"attn_mask": torch.zeros(5, 5).long()},
    "mask_of_another_float": {"attn_mask": torch.zeros(5, 5).half()},
    "mask_and_causal": {"query": X[0], "key": X[0], "value": X[0], "attn_mask": torch.zeros(5, 5), "is_causal": True},
    "causal_bias_and_causal": {"attn_mask": bias.causal_lower_right(5, 5), "is_causal": True},
    "causal_bias_of_other_lengths": {"attn_mask": bias.causal_lower_right(4, 5)},
    "dropout_above_one": {"dropout_p": 1.5},
    "dropout_none": {"dropout_p": None},
    "causal_int": {"is_causal": 1},
    "gqa_int": {"enable_gqa": 1},
    "scale_text": {"scale": "1"},
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_torch_rejects_raises_the_same_type(name):
    errors = []
    for function in (theirs, ours):
        with sdpa_kernel(SDPBackend.MATH), pytest.raises((TypeError, ValueError, RuntimeError, IndexError)) as caught:
            function(**{"query": X, "key": X, "value": X} | REJECTED[name])
        errors.append(caught.type)
    assert errors[0] is errors[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict.fromkeys(("query", "key", "value"), X.double()), NotImplementedError, "float64"),
        ({"dropout_p": -0.1}, RuntimeError, "from 0 to 1"),
        ({"window_size": 3}, TypeError, "two ints"),
        ({"window_size": (-2, 0)}, ValueError, "at least 0"),
        ({"softcap": -1}, ValueError, "positive"),
        ({"softcap": 1e39}, ValueError, "finite in float32"),
        ({"attn_mask": bias.causal_upper_left(5, 5), "bottom_right": True}, ValueError, "upper left"),
        ({"alibi": torch.ones(4)}, TypeError, "slopes"),
        ({"sinks": torch.zeros(3)}, RuntimeError, "4 heads"),
        ({"key_lengths": torch.ones(2)}, RuntimeError, "int32 or int64"),
        ({"query_lengths": torch.ones(3).int()}, RuntimeError, r"\[2\]"),
        ({"key_lengths": torch.tensor([1, 2**32 + 1])}, ValueError, "from 0 to 5"),
    ],
)
def test_bad_extras(options, error, message):
    with pytest.raises(error, match=message):
        ours(**{"query": X, "key": X, "value": X} | options)
