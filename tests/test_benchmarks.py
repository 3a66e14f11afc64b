"""The programs in `benchmarks/` that also run with no GPU, with stand-ins for their rivals. Nothing is timed."""

import importlib
import sys
from itertools import cycle, pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import sdpa_graph

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


@pytest.fixture
def load(monkeypatch):
    """Imports a program. On its clock, each call takes a millisecond."""
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that the cases shrink on any machine
    monkeypatch.setenv("SDPA_GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(sdpa_graph, "time_ms", lambda work, **options: [1.0])
    monkeypatch.setitem(sys.modules, "cudnn", sdpa_graph)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(mla=SimpleNamespace(**{Mla.NAME: Mla})))
    return importlib.import_module


class Mla:
    """Computes attention from the arguments that FlashInfer documents."""

    NAME = "BatchMLAPagedAttentionWrapper"

    def __init__(self, workspace, backend):
        pass

    def plan(self, q_starts, page_starts, pages, lengths, heads, latent, rotated, page_size, causal, scale, *types):
        self.sequences = [*zip(pairwise(q_starts), pairwise(page_starts), lengths, strict=True)]
        self.pages, self.causal, self.scale = pages, causal, scale

    def run(self, q_latent, q_rotated, latents, rotated):
        o = torch.empty_like(q_latent)
        for queries, pages, keys in self.sequences:
            rows = slice(*queries)
            v, k = (x[self.pages[slice(*pages)]].flatten(0, 1)[:keys].float() for x in (latents, rotated))
            scores = (q_latent[rows].float() @ v.T + q_rotated[rows].float() @ k.T) * self.scale
            ahead = torch.arange(keys) > torch.arange(keys - len(scores), keys)[:, None, None]
            o[rows] = scores.masked_fill(ahead & self.causal, -torch.inf).softmax(2) @ v
        return o


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("host_costs", "times as fast as cuDNN", 2),
        ("large_scores", "over cuDNN's: 1.00, 1.00", 10),
        ("latent_attention", "times as fast as FlashInfer", 5),
        ("mask_costs", "µs over", 9),
        ("serving_options", "; invariant", 13),
    ],
)
def test_each_case_passes_its_check_and_is_reported(load, capsys, name, text, count):
    load(name).main()
    assert capsys.readouterr().out.count(text) == count


def test_a_speed_up_is_the_rivals_time_over_ours(load, capsys, monkeypatch):
    times = cycle([1.0, 3.0])
    monkeypatch.setattr(sdpa_graph, "time_ms", lambda work, **options: [next(times)])
    load("fp8_backward").main()
    out = capsys.readouterr().out
    assert out.count("speed-up 3.00") == 4 and "geomean 3.00, worst 3.00" in out


@pytest.mark.parametrize("name", ["fp8_backward", "serving_options"])
def test_a_plan_that_writes_nothing_gets_no_time(load, capsys, monkeypatch, name):
    program = load(name)
    if name == "fp8_backward":  # its inputs come from a forward pass, which must still run
        inputs = program.draw(1, 16, False)
        monkeypatch.setattr(program, "draw", lambda *shape: inputs)
    monkeypatch.setattr(sdpa_graph.Graph, "execute", lambda *arguments, **options: None)
    with pytest.raises(SystemExit, match="wrong by"):
        program.main()
    assert "µs" not in capsys.readouterr().out


def test_spellings_of_different_masks_are_not_compared(load):
    program = load("mask_costs")
    attend, q, k = program.scaled_dot_product_attention, program.randn(1, 1, 8, 16), program.randn(1, 1, 8, 16)
    with pytest.raises(SystemExit, match="differ"):
        program.compare("", (attend, lambda *inputs: attend(*inputs, is_causal=True)), q, k)
