"""Dense attention of one shape, in either direction, declared by UID."""

import math
from typing import NamedTuple

import numpy as np

import sdpa_graph as sg

Q, K, V, OUT, STATS, D_OUT, DQ, DK, DV = range(1, 10)


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    features: int
    causal: bool = False

    def dim(self, uid):
        if uid in (K, V, DK, DV):
            return self.batch, self.kv_heads, self.keys, self.features
        return self.batch, self.heads, self.queries, 1 if uid == STATS else self.features

    def declare(self, backward, dtype=np.float16, stats=True, deterministic=False, **options):
        graph = sg.pygraph(io_data_type=dtype, **options)

        def tensor(uid):
            dim = self.dim(uid)
            stride = [math.prod(dim[axis + 1 :]) for axis in range(4)]
            return graph.tensor(dim, stride, np.float32 if uid == STATS else dtype, uid=uid)

        scores = dict(attn_scale=self.features**-0.5, use_causal_mask_bottom_right=self.causal)
        if backward:
            inputs = map(tensor, (Q, K, V, OUT, D_OUT, STATS))
            uids = DQ, DK, DV
            results = graph.sdpa_backward(*inputs, use_deterministic_algorithm=deterministic, **scores)
        else:
            uids, results = (OUT, STATS), graph.sdpa(*map(tensor, (Q, K, V)), generate_stats=stats, **scores)
        for uid, result in zip(uids, results, strict=True):
            if result is not None:
                result.set_output(True).set_uid(uid)
        return graph

    def pack(self, handle=None, dtype=np.float16):
        """For both directions. The inputs are standard normal, and repeat after about a million elements."""
        pack = {
            uid: sg.DeviceArray(self.dim(uid), np.float32 if uid == STATS else dtype, handle)
            for uid in range(Q, DV + 1)
        }
        for uid in (Q, K, V, D_OUT):
            values = np.random.default_rng(uid).standard_normal(1_000_003, np.float32).astype(dtype)
            pack[uid].copy_from(np.resize(values, self.dim(uid)))
        return pack


def runner(graph, pack, handle=None):
    graph.build()
    workspace = sg.DeviceArray(graph.get_workspace_size(), np.uint8, handle)
    return lambda: graph.execute(pack, workspace, handle)
