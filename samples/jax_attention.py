"""Causal grouped-query attention in JAX, with each example's gradients from `jit`, `vmap` and `grad` together."""

import os

import numpy as np
from _common import check, reference_attention

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU's memory

import jax

from sdpa_graph.jax import dot_product_attention

BATCH, TOKENS, DIM = 3, 160, 64
rng = np.random.default_rng(0)
q, k, v, do = (rng.standard_normal((BATCH, TOKENS, heads, DIM)).astype(np.float16) for heads in (4, 2, 2, 4))


def loss(q, k, v, do):
    output = dot_product_attention(q, k, v, is_causal=True)
    return (output * do).sum(), output


gradients, output = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2), has_aux=True)))(q, k, v, do)

q, k, v, do = (x.swapaxes(1, 2) for x in (q, k, v, do))
wanted = reference_attention(q, k, v, DIM**-0.5, visible=np.tri(TOKENS, dtype=bool), do=do)
for name, got, want in zip(("O", "dQ", "dK", "dV"), (output, *gradients), wanted, strict=True):
    print(f"{name} on {got.device}: error {check(name, np.asarray(got).swapaxes(1, 2), want):.1e}")
