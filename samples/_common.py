"""What the samples share: the choice of device, attention in plain float64, and a check that exits if it fails."""

import json
import sys

import numpy as np

import sdpa_graph as sg


def open_chip(arch=None):
    """A handle on the default device. If `arch` names another chip than that, on an emulation of it."""
    try:
        absent = arch not in (None, json.loads(sg.create_device_properties(0).serialize())["body"]["arch"])
        handle = sg.create_handle(f"emulate:{arch}" if absent else None)
    except (ValueError, sg.DeviceError, sg.CompileError) as error:
        sys.exit(str(error))
    print(f"device: {sg.describe_device(handle)}")
    if absent:
        print(f"There is no {arch} here, so this runs in emulation. Its times say nothing about the chip.")
    return handle


def reference_attention(q, k, v, scale, visible=True, do=None, score_mod=lambda s: s, slope=lambda s: 1.0):
    """On (..., heads, tokens, features). Returns O, or with `do` the tuple (O, dQ, dK, dV)."""
    heads, group = k.shape[-3], q.shape[-3] // k.shape[-3]
    q, k, v = q.astype(np.float64), *(np.repeat(x.astype(np.float64), group, -3) for x in (k, v))
    products = scale * q @ k.mT
    scores = np.where(visible, score_mod(products), -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    o = p @ v
    if do is None:
        return o
    do = do.astype(np.float64)
    ds = p * (do @ v.mT - (do * o).sum(-1, keepdims=True)) * slope(products) * scale
    dk, dv = (x.reshape(*x.shape[:-3], heads, group, *x.shape[-2:]).sum(-3) for x in (ds.mT @ q, p.mT @ do))
    return o, ds @ k, dk, dv


def check(name, got, want, tolerance=3e-3):
    """Returns the worst error, as a fraction of the largest value, and exits if that is over `tolerance`."""
    error = np.abs(got.astype(np.float64) - want).max() / np.abs(want).max()
    if not error <= tolerance:  # NaN too
        sys.exit(f"{name} is wrong: its error is {error:.1e}, and may be {tolerance:.0e} at most")
    return error
