"""Compiles and disassembles a kernel, or skips the test where the tool is missing."""

import re
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

import sdpa_graph as sg
from sdpa_graph.backends.architectures import ARCHITECTURES
from sdpa_graph.backends.compilers.clang import Clang
from sdpa_graph.backends.compilers.hiprtc import Hiprtc
from sdpa_graph.backends.compilers.nvrtc import Nvrtc


def compiled(kernel, chip):
    kind = Nvrtc if chip.startswith("sm_") else Clang if chip in ("gfx950", "gfx1153") else Hiprtc
    try:
        compiler = kind(ARCHITECTURES[chip])
    except sg.CompileError as error:
        pytest.skip(str(error))
    return compiler.compile(kernel)


def disassembly(binary, chip, folder):
    wheel = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin/nvdisasm")
    tools = [wheel, "nvdisasm"] if chip.startswith("sm_") else ["llvm-objdump-22", "llvm-objdump"]
    if not (tool := next(filter(None, map(shutil.which, tools)), None)):
        pytest.skip(f"needs {tools[-1]}")
    (folder / "kernel").write_bytes(binary)
    flags = ["-c"] if chip.startswith("sm_") else ["-d"]
    return subprocess.run([tool, *flags, folder / "kernel"], capture_output=True, text=True, check=True).stdout


def sources_of_left_operands(code):
    """For each wgmma in a disassembly whose left operand is in registers: the opcodes whose results reach that."""
    instructions, labels = [], {}
    for label, text in re.findall(r"^(\.L_x_\d+):|^\s*/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", code, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(text)
    before = defaultdict(list)
    for at, text in enumerate(instructions):
        for label in re.findall(r"\.L_x_\d+", text) if re.search("BRA|BRX", text) else ():
            before[labels[label]].append(at)
        if not re.match("BRA `|BRX|EXIT|BPT", text):
            before[at + 1].append(at)

    def sources(at, register):
        opcodes, seen, pending = set(), set(), set(before[at])
        while pending:
            seen.add(at := pending.pop())
            opcode, written = _written_by(instructions[at])
            if register in written:
                opcodes.add(opcode)
            if register not in written or instructions[at].startswith("@"):
                pending |= set(before[at]) - seen
        return opcodes

    products = ((at, re.match(r"[HQ]GMMA\S+ R\d+, R(\d+),", text)) for at, text in enumerate(instructions))
    return [sources(at, int(found[1])) for at, found in products if found]


def _written_by(instruction):
    """Its opcode and the registers that it writes, if it is one of those that make a wgmma's operand."""
    if found := re.match(r"(?:@\S+ )?(LDSM|F2FP)\S* R(\d+)", instruction):
        return found[1], range(int(found[2]), int(found[2]) + (4 if found[1] == "LDSM" else 1))
    return None, ()
