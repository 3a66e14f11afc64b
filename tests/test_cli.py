"""`info` and `compile`."""

import os
import subprocess
import sys

import pytest

from sdpa_graph import CompileError
from sdpa_graph.backends.architectures import ARCHITECTURES
from sdpa_graph.backends.compilers import gpu_compiler
from sdpa_graph.backends.compilers.resources import resources_of
from sdpa_graph.cli import main


def test_info_says_what_to_install_and_why_the_cache_is_unusable(tmp_path):
    (tmp_path / "file").touch()
    code = "import sys, runpy; sys.modules.update(cuda=None, hip=None);"
    code += "runpy.run_module('sdpa_graph', run_name='__main__')"
    environment = os.environ | {
        "PATH": "",
        "CXX": "",
        "ROCM_PATH": str(tmp_path),
        "SDPA_GRAPH_CACHE_DIR": str(tmp_path / "file/cache"),
    }
    out = subprocess.run(
        [sys.executable, "-c", code, "info"], env=environment, check=True, capture_output=True, text=True
    ).stdout
    for words in (
        "cpu: ",
        "install cuda-bindings",
        "install hip-python",
        "install clang",
        "0 kernels",
        "file cannot be written to",
    ):
        assert words in out
    assert all(name in out for name in ARCHITECTURES)


@pytest.mark.parametrize(("chip", "suffix"), [("gfx942", ".hsaco"), ("sm_90", ".cubin")])
def test_compile_writes_the_binaries_and_shows_what_they_use(chip, suffix, tmp_path, capsys):
    try:
        gpu_compiler(ARCHITECTURES[chip])
    except CompileError as error:
        pytest.skip(str(error))
    narrowed = ["--direction", "fwd", "--dtype", "bf16", "--head-dim", "64", "--mask", "causal"]
    assert main(["compile", "--arch", chip, "--out", str(tmp_path / "new"), *narrowed]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "fwd_bf16_d64_causal" in line]
    assert len(rows) == len(list((tmp_path / "new").iterdir())) > 0
    for plan, kernel, _, registers, _, spilled, waves in rows:
        used = resources_of((tmp_path / "new" / f"{plan}.{kernel}{suffix}").read_bytes())
        assert (int(registers), int(spilled)) == (used.registers, used.scratch_bytes) and int(waves) >= 1


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("compile --arch gfx803 --out x", "gfx803"),
        ("compile --arch gfx942", "--out"),
        ("compile --arch gfx942 --out x --head-dim 64 0", "--head-dim"),
        ("info now", "now"),
        ("nope", "usage"),
    ],
)
def test_bad_input_is_named(words, named, capsys):
    assert main(words.split()) == 2 and named in capsys.readouterr().err
