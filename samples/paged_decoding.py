"""Decoding from a paged KV cache. One plan serves every step: only the lengths and the page table change."""

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg

HEADS, KV_HEADS, DIM, PAGE, POOL, MAX_TOKENS = 8, 2, 128, 16, 40, 256
PROMPTS = [200, 15, 63]
BATCH = len(PROMPTS)
handle, random = open_chip(), np.random.default_rng(0)

q = sg.DeviceArray((BATCH, HEADS, 1, DIM), np.float16, handle)
k_pool, v_pool = (sg.DeviceArray((POOL, KV_HEADS, PAGE, DIM), np.float16, handle) for _ in "kv")
table = sg.DeviceArray((BATCH, 1, MAX_TOKENS // PAGE, 1), np.int32, handle)
len_q, len_kv = (sg.DeviceArray((BATCH, 1, 1, 1), np.int32, handle).copy_from(1) for _ in "qk")

with sg.Graph(handle=handle, io_data_type=sg.data_type.HALF) as graph:
    result, _ = graph.sdpa(
        q, k_pool, v_pool, attn_scale=DIM**-0.5, generate_stats=False,
        use_padding_mask=True, seq_len_q=len_q, seq_len_kv=len_kv,
        paged_attention_k_table=table, paged_attention_v_table=table,
    )  # fmt: skip
    graph.set_io_tuples([q, k_pool, v_pool, table, len_q, len_kv], [result.set_output(True)])
print(f"plan: {graph.get_plan_name_at_index(0)}")

# The cache is kept on the host here, and copied whole. What no sequence has written may hold anything.
pools = np.full((2, *k_pool.shape), np.nan, np.float16)
pages, free_pages = np.full(table.shape, -1), list(random.permutation(POOL))
history = [[] for _ in PROMPTS]


def append_token(b):
    entry, row = divmod(len(history[b]), PAGE)
    if row == 0:
        pages[b, 0, entry] = free_pages.pop()
    history[b].append(random.standard_normal((2, KV_HEADS, DIM)).astype(np.float16))
    pools[:, pages[b, 0, entry, 0], :, row] = history[b][-1]


for b, prompt in enumerate(PROMPTS):
    for _ in range(prompt):
        append_token(b)

for step in range(3):
    for b in range(BATCH):
        append_token(b)
    lengths = list(map(len, history))
    q.copy_from(random.standard_normal(q.shape))
    for array, values in ((k_pool, pools[0]), (v_pool, pools[1]), (table, pages)):
        array.copy_from(values)
    len_kv.copy_from(np.reshape(lengths, len_kv.shape))
    o = graph(q, k_pool, v_pool, table, len_q, len_kv).numpy()

    wanted = [reference_attention(x, *np.stack(past, 2), DIM**-0.5) for x, past in zip(q.numpy(), history, strict=True)]
    print(f"step {step}: lengths {lengths}, error {check('O', o, np.stack(wanted)):.1e}")
