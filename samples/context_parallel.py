"""Causal attention over a sequence that is sharded across ranks, checked against one process.

    torchrun --standalone --nproc-per-node 4 samples/context_parallel.py

Run plainly, it starts two ranks in that way. They use NCCL or RCCL if each has a GPU, and else gloo on the CPU.
"""

import os
import subprocess
import sys

if "RANK" not in os.environ:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    sys.exit(subprocess.run([*torchrun, "--nproc-per-node=2", __file__]).returncode)

import torch
import torch.distributed as dist
from _common import check

from sdpa_graph.torch import scaled_dot_product_attention
from sdpa_graph.torch.distributed import gather, ring_attention, shard

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
ranks = dist.get_world_size()

torch.manual_seed(0)  # only for the check does each rank make the whole sequence
*whole, do = torch.randn(4, 1, 4, 256 * ranks, 64).to(device, torch.float16)

shards = [shard(x, dim=2).requires_grad_() for x in whole]
output = ring_attention(*shards, is_causal=True)
output.backward(shard(do, dim=2))

expected = scaled_dot_product_attention(*(x.requires_grad_() for x in whole), is_causal=True)
expected.backward(do)
pairs = [(output, expected.detach()), *((part.grad, x.grad) for part, x in zip(shards, whole, strict=True))]
for name, (got, want) in zip(("O", "dQ", "dK", "dV"), pairs, strict=True):
    error = check(name, gather(got, dim=2).cpu().numpy(), want.cpu().numpy())
    if dist.get_rank() == 0:
        print(f"{name} from {ranks} ranks on {dist.get_backend()}: error {error:.1e}")
dist.destroy_process_group()
