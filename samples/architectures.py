"""One causal, windowed GQA problem on every known chip: how the portable engine tiles it, and whether it is right."""

import argparse
import functools
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from _common import check, open_chip, reference_attention

import sdpa_graph as sg
from sdpa_graph.backends.architectures import ARCHITECTURES

BATCH, HEADS, KV_HEADS, TOKENS, DIM, WINDOW = 2, 4, 2, 330, 64, 256
PLANNED_TOKENS = 32768  # enough to fill any chip; a kernel takes its lengths at run time
CAN_EMULATE = sys.platform == "linux" and any(map(shutil.which, ("g++", "clang++")))
RANDOM = np.random.default_rng(0)
INPUTS = [RANDOM.standard_normal((BATCH, h, TOKENS, DIM)).astype(np.float16) for h in (HEADS, KV_HEADS, KV_HEADS)]


def declare(tokens, **options):
    graph = sg.pygraph(io_data_type=sg.data_type.HALF, **options)
    tensors = [
        graph.tensor((BATCH, h, tokens, DIM), (h * tokens * DIM, tokens * DIM, DIM, 1))
        for h in (HEADS, KV_HEADS, KV_HEADS)
    ]
    o, _ = graph.sdpa(
        *tensors, attn_scale=DIM**-0.5, use_causal_mask=True, sliding_window_length=WINDOW, generate_stats=False
    )
    return graph, [*tensors, o.set_output(True)]


def error_of(config, handle):
    graph, tensors = declare(TOKENS, handle=handle)
    graph.select_config(config)
    graph.build()
    arrays = [sg.DeviceArray.from_numpy(x, handle) for x in (*INPUTS, np.full_like(INPUTS[0], np.nan))]
    graph.execute(dict(zip(tensors, arrays, strict=True)), sg.DeviceArray(graph.get_workspace_size(), handle=handle))
    behind = np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    want = reference_attention(*INPUTS, DIM**-0.5, visible=(behind >= 0) & (behind < WINDOW))
    return check(f"O from {config}", arrays[-1].numpy(), want)


def report(chip, handle=None):
    """The verdict needs no device and no compiler. With no handle, the run is emulated."""
    graph, _ = declare(PLANNED_TOKENS, device_property=sg.create_device_properties(chip))
    verdict = next(v for v in graph.explain().verdicts if v.name.startswith("portable"))
    if verdict.status == "refused":
        return f"{chip:8} refused: {verdict.reason}"
    result = "not run"
    if handle or CAN_EMULATE:
        result = f"{error_of(verdict.name, handle or sg.create_handle(f'emulate:{chip}')):.1e}"
    arch = ARCHITECTURES[chip]
    atom = arch.atoms["wide" in verdict.name].name
    lds = f"{verdict.shared_bytes >> 10} of {arch.shared_bytes >> 10} KB"
    return f"{chip:8} {arch.wave_size:4} {atom:14} {lds:>12}  fits    {result:8} {verdict.name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, help="only this chip; it is emulated if it is not here")
    chip = parser.parse_args().arch
    handle = open_chip(chip) if chip else None
    if not chip:
        print("Every run is in emulation." if CAN_EMULATE else "There is no C++ compiler, so nothing is emulated.")
    print(f"fp16, batch {BATCH}, {HEADS}/{KV_HEADS} heads, head dim {DIM}, causal, window {WINDOW}")
    print(f"Each config is the choice for {PLANNED_TOKENS} tokens, and is checked on {TOKENS}.")
    print(f"{'chip':8} wave {'atom':14} {'LDS':>12}  verdict error    config")
    with ThreadPoolExecutor(4) as pool:  # the time goes to the compiler
        for line in pool.map(functools.partial(report, handle=handle), [chip] if chip else ARCHITECTURES):
            print(line)


if __name__ == "__main__":
    main()
