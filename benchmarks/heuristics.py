"""The heuristics' choice against the autotuned best on the default GPU, on 40 shapes drawn from a seed (argument)."""

import math
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from _shapes import STATS, K, Q, Shape

import sdpa_graph as sg

ROOM = Shape(1, 1, 1, 1 << 19, 1 << 19, 128)  # every shape's tensors fit in this one's


def draws(seed):
    """Of every five, two are prefills, one a decode and two backward."""
    r, count = random.Random(seed), 0
    while count < 40:
        backward, decode = count % 5 > 2, count % 5 == 2
        heads = r.choice((8, 12, 16, 24, 32, 40))
        keys = round(2 ** (r.uniform(9, 16) if decode else r.uniform(7, 13)))
        queries = r.choice((1, 1, 4)) if decode else r.choice((keys, keys, keys, r.randint(64, keys)))
        batch, features = round(2 ** r.uniform(0, 6)), r.choice((64, 128, 128, 256))
        shape = Shape(batch, heads, heads // r.choice((1, 4)), queries, keys, features, r.random() < 0.5)
        if all(math.prod(shape.dim(uid)) <= math.prod(ROOM.dim(uid)) for uid in (Q, K, STATS)):
            count += 1
            yield shape, backward


def main(seed):
    cases, buffers = list(draws(seed)), ROOM.pack()
    pack = {uid: buffer.address for uid, buffer in buffers.items()}
    forwards = [(shape, False) for shape, _ in cases]  # a backward case needs one too
    graphs = {(shape, backward): shape.declare(backward) for shape, backward in (*forwards, *cases)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda graph: graph.build_plans(sg.build_plan_policy.ALL), graphs.values()))
    losses = []
    for shape, backward in cases:
        if backward:  # for O and Stats
            graphs[shape, False].execute(pack, sg.DeviceArray(graphs[shape, False].get_workspace_size()))
        graph = graphs[shape, backward]
        chosen = graph.get_plan_name_at_index(0)
        times = graph.autotune(pack)
        best = min(times, key=times.get)
        losses.append(times[chosen] / times[best])
        if losses[-1] > 1.03:
            print(f"{shape}\n  {times[chosen] * 1e3:8.1f} µs {chosen}\n  {times[best] * 1e3:8.1f} µs {best}")
    loss = statistics.geometric_mean(losses)
    print(
        f"{sg.describe_device()}: the choice takes {loss:.3f} of the best time in geomean, {max(losses):.2f} at worst"
    )


with tempfile.TemporaryDirectory() as cache:  # no earlier tuning may count, and this one is not kept
    os.environ["SDPA_GRAPH_CACHE_DIR"] = cache
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 0)
