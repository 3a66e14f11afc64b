"""Disassembles a kernel's binary, or skips the test where the tool is missing."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest


def disassembly(binary, chip, folder):
    wheel = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin/nvdisasm")
    tools = [wheel, "nvdisasm"] if chip.startswith("sm_") else ["llvm-objdump-22", "llvm-objdump"]
    if not (tool := next(filter(None, map(shutil.which, tools)), None)):
        pytest.skip(f"needs {tools[-1]}")
    (folder / "kernel").write_bytes(binary)
    flags = ["-c"] if chip.startswith("sm_") else ["-d"]
    return subprocess.run([tool, *flags, folder / "kernel"], capture_output=True, text=True, check=True).stdout
