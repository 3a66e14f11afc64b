"""The cuda and hip devices with no GPU. Each check needs a process of its own, which loads the library we choose."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sdpa_graph.backends.architectures import ARCHITECTURES
from sdpa_graph.backends.compilers import gpu_compiler
from sdpa_graph.backends.detection import survey_cuda, survey_hip
from sdpa_graph.errors import CompileError

DOUBLES = Path(__file__).parent / "doubles"
RUNTIMES = {
    "cuda": ("cuda_driver.cpp", "libcuda.so.1", "sm_90"),
    "hip": ("hip_runtime.cpp", "libamdhip64.so", "gfx942"),
}


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, text=True, capture_output=True, timeout=600)


def error_of_opening(name, prelude="", **environment):
    code = f"{prelude}\nfrom sdpa_graph.backends.devices import open_device\nopen_device({name!r})"
    return run_python("-c", code, **environment).stderr.splitlines()[-1]


@pytest.mark.parametrize("kind", RUNTIMES)
def test_through_the_real_bindings_on_a_double(kind, tmp_path):
    source, name, chip = RUNTIMES[kind]
    if sys.platform != "linux" or not shutil.which("c++") or not importlib.util.find_spec(kind):
        pytest.skip(f"needs Linux, a C++ compiler and the Python bindings of {kind}")
    try:
        gpu_compiler(ARCHITECTURES[chip])
    except CompileError as error:
        pytest.skip(str(error))
    library = tmp_path / "lib" / name
    library.parent.mkdir()
    flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{name},-Bsymbolic"]
    subprocess.run(["c++", *flags, DOUBLES / source, "-o", library, "-ldl"], check=True)
    result = run_python(
        *("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", DOUBLES / "device_checks.py"),
        PYTEST_ADDOPTS="",
        DOUBLE_KIND=kind,
        DOUBLE_LIBRARY=str(library),
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, (str(library.parent), os.environ.get("LD_LIBRARY_PATH")))),
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_real_hip_runtime_with_no_gpu_gives_a_clear_error():
    libraries = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    if not (libraries / "libamdhip64.so").exists() or not importlib.util.find_spec("hip") or survey_hip().present:
        pytest.skip("needs ROCm, hip-python and no AMD GPU")
    # A ROCm from conda needs its own libstdc++, which is newer than the system's.
    error = error_of_opening("hip", LD_LIBRARY_PATH=str(libraries))
    assert "DeviceError: there is no device hip:0: HIP finds no AMD GPU" in error


@pytest.mark.parametrize(("kind", "package"), [("cuda", "cuda-bindings"), ("hip", "hip-python")])
def test_missing_bindings_are_named(kind, package):
    error = error_of_opening(kind, f"import sys; sys.modules[{kind!r}] = None")
    assert "DeviceError" in error and f"install {package}" in error


def test_cuda_with_no_gpu_gives_a_clear_error():
    if survey_cuda().present:
        pytest.skip("needs a machine with no NVIDIA GPU")
    assert "DeviceError" in error_of_opening("cuda")
