"""How error against float64 grows with the spread of the scores, beside cuDNN's. With no GPU the case shrinks.

Standard normal inputs give scores with a standard deviation of 1. A trained model's are often several times that, and
then a few keys dominate each row.
"""

from typing import Any

import torch
from _rivals import Library, graph_libraries, workspace_of
from torch import Tensor

import sdpa_graph as sg

DEVICE, SHRUNK_BY = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 64)
HEADS, TOKENS, FEATURES = 8, 4096 // SHRUNK_BY, 128
SPREADS = 1, 2, 4, 8, 32
O_SCALE = 64.0
TYPES = {"HALF": torch.float16, "BFLOAT16": torch.bfloat16}


def run(library: Library, graph: Any, pack: dict[Any, Tensor], results: Any, arrays: list[Tensor]) -> None:
    for result, x in zip(results, arrays, strict=True):
        pack[result.set_output(True).set_dim(list(x.shape)).set_stride(list(x.stride()))] = x
    library.build(graph)
    graph.execute(pack, workspace_of(graph, DEVICE), handle=library.handle)
    sg.synchronize()  # before the workspace is freed


def attend(library: Library, data_type: str, inputs: list[Tensor], scale: float) -> list[Tensor]:
    """O, dQ, dK and dV, from Q, K, V and dO."""
    o, *gradients = (torch.full_like(x, torch.nan) for x in inputs)
    stats = torch.empty(1, HEADS, TOKENS, 1, device=DEVICE)

    graph = library.pygraph(data_type)
    pack = {graph.tensor_like(x): x for x in inputs[:3]}
    results = graph.sdpa(*pack, attn_scale=scale, generate_stats=True)
    results[1].set_data_type(library.module.data_type.FLOAT)
    run(library, graph, pack, results, [o, stats])

    graph = library.pygraph(data_type)
    pack = {graph.tensor_like(x): x for x in (*inputs[:3], o, inputs[3], stats)}
    run(library, graph, pack, graph.sdpa_backward(*pack, attn_scale=scale), gradients)
    return [o, *gradients]


def attend_in_fp8(library: Library, inputs: list[Tensor], scale: float) -> Tensor:
    """O, from Q, K and V. Its scale suits the largest spread."""
    types, graph = library.module.data_type, library.pygraph("FP8_E4M3")
    scales = [torch.full((1, 1, 1, 1), x, device=DEVICE) for x in (1.0, 1.0, 1.0, 1 / 256, 256.0, O_SCALE)]
    pack = {graph.tensor(dim=x.shape, stride=x.stride(), data_type=types.FP8_E4M3): x for x in inputs}
    pack |= {graph.tensor_like(x): x for x in scales}
    o, _, *amaxes = graph.sdpa_fp8(*pack, attn_scale=scale, generate_stats=False)
    results = [o.set_data_type(types.FP8_E4M3), *(x.set_data_type(types.FLOAT) for x in amaxes)]
    arrays = [torch.empty_like(inputs[0]), scales[0].clone(), scales[0].clone()]
    run(library, graph, pack, results, arrays)
    return arrays[0].float() / O_SCALE


def exact(inputs: list[Tensor], scale: float) -> list[Tensor]:
    """The same, for the last head."""
    q, k, v, d_o = (x[0, -1].double().requires_grad_() for x in inputs)
    o = (q @ k.T * scale).softmax(1) @ v
    return [o.detach(), *torch.autograd.grad(o, (q, k, v), d_o)]


def errors(results: list[Tensor], wanted: list[Tensor]) -> tuple[float, float]:
    """O's, and the worst gradient's."""
    each = torch.stack([(x[0, -1] - y).norm() / y.norm() for x, y in zip(results, wanted, strict=True)])
    return float(each[0]), float(each[1:].max())


def main() -> None:
    torch.manual_seed(0)
    print(sg.describe_device())
    libraries = graph_libraries()
    for data_type, dtype in TYPES.items():
        inputs = list(torch.randn(4, 1, HEADS, TOKENS, FEATURES, device=DEVICE, dtype=dtype))
        for spread in SPREADS:
            scale = spread * FEATURES**-0.5
            wanted = exact(inputs, scale)
            ours, *rivals = (errors(attend(library, data_type, inputs, scale), wanted) for library in libraries)
            over = [f"over cuDNN's: {ours[0] / theirs[0]:.2f}, {ours[1] / theirs[1]:.2f}" for theirs in rivals]
            print(f"{data_type:8} spread {spread:2}: forward {ours[0]:.1e}, backward {ours[1]:.1e}", *over, sep="; ")

    inputs = list(torch.randn(4, 1, HEADS, TOKENS, FEATURES, device=DEVICE).to(torch.float8_e4m3fn))
    for spread in SPREADS:
        scale = spread * FEATURES**-0.5
        o = exact(inputs, scale)[0]
        results = (attend_in_fp8(library, inputs[:3], scale)[0, -1] for library in libraries)
        own, *others = (float((x - o).norm() / o.norm()) for x in results)
        over = [f"over cuDNN's: {own / theirs:.2f}" for theirs in others]
        print(f"FP8_E4M3 spread {spread:2}: forward {own:.1e}", *over, sep="; ")


if __name__ == "__main__":
    main()
