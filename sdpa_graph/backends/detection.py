"""Finds GPUs and their packages from files alone. Asking a runtime would start it, and break every later fork."""

import ctypes
import glob
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from sdpa_graph.backends.architectures import ARCHITECTURES

INSTALL_CUDA = "install cuda-bindings and nvidia-cuda-nvrtc, which the extra `cuda` of sdpa-graph brings"
INSTALL_HIP = "install hip-python and ROCm 6 or later, and set ROCM_PATH if ROCm is not in /opt/rocm"

_NVIDIA_NODES = ("/dev/nvidia[0-9]*", "/proc/driver/nvidia/gpus/*", "/dev/dxg")  # the last is WSL's
_AMD_NODE = "/dev/kfd"
_AMD_TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes/*/properties"


class Survey(NamedTuple):
    present: bool
    obstacle: str | None = None  # why a GPU that is present cannot be used


def survey_cuda() -> Survey:
    if _hidden("CUDA_VISIBLE_DEVICES") or not any(map(glob.glob, _NVIDIA_NODES)) or not _loads("libcuda.so.1"):
        return Survey(False)
    return Survey(True, None if is_installed("cuda.bindings") else f"to use the NVIDIA GPU, {INSTALL_CUDA}")


def survey_hip() -> Survey:
    if _hidden("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") or not os.path.exists(_AMD_NODE):
        return Survey(False)
    chips = _amd_chips()
    if chips and "HSA_OVERRIDE_GFX_VERSION" not in os.environ and not any(chip in ARCHITECTURES for chip in chips):
        return Survey(True, f"the AMD GPU is a {chips[0]}, for which there are no kernels")
    rocm = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
    has_runtime = os.path.exists(f"{rocm}/lib/libamdhip64.so") or is_installed("rocm_sdk") or _loads("libamdhip64.so")
    return Survey(True, None if has_runtime and is_installed("hip") else f"to use the AMD GPU, {INSTALL_HIP}")


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent package
        return False


def _hidden(*variables: str) -> bool:
    """Whether the first of these lists of visible devices that is set hides them all."""
    listed = next((os.environ[name] for name in variables if name in os.environ), "0")
    return listed.split(",")[0].strip() in ("", "-1")


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _amd_chips() -> list[str]:
    """The kernel driver writes gfx90a as 90010: two decimal digits for each hexadecimal one, and 0 for a CPU."""
    chips = []
    for path in sorted(glob.glob(_AMD_TOPOLOGY)):
        try:
            found = re.search(r"^gfx_target_version ([1-9][0-9]*)", Path(path).read_text(), re.MULTILINE)
        except OSError:  # a container lists the nodes that it may not read too
            continue
        if found:
            number = int(found[1])
            chips.append(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    return chips
