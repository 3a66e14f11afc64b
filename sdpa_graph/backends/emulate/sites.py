"""Turns the code offsets in the runtime's messages into source lines."""

import re
import shutil
import subprocess
import tempfile

from sdpa_graph.backends.emulate.toolchain import FOLDER, KERNELS

_SITE = re.compile(r"@([0-9a-f]+);")


def name_sites(message: str, binary: bytes) -> str:
    """Each site becomes its chain of inlined calls, innermost first: "softmax.h:40 < forward.h:112"."""
    offsets = list(dict.fromkeys(_SITE.findall(message)))
    chains = dict(zip(offsets, _chains(offsets, binary), strict=False))
    return _SITE.sub(lambda site: chains.get(site[1]) or f"code offset 0x{site[1]}", message)


def _chains(offsets: list[str], binary: bytes) -> list[str]:
    program = shutil.which("addr2line") or shutil.which("llvm-addr2line")
    if program is None or not offsets:
        return []
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = subprocess.run([program, "-ai", "-e", file.name, *offsets], capture_output=True, text=True).stdout
    chains = []
    for frames in re.split(r"^0x[0-9a-f]+$", listing, flags=re.MULTILINE)[1:]:
        lines = re.findall(r"^(.*:[1-9][0-9]*)", frames, flags=re.MULTILINE)
        kept = (line.removeprefix(f"{KERNELS}/").lstrip("./") for line in lines if not line.startswith(str(FOLDER)))
        chains.append(" < ".join(dict.fromkeys(kept)))
    return chains
