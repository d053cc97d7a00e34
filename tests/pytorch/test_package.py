"""The installed package: what it holds, what its import checks, and its CUDA allocator."""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch


def run_python(script, **environment):
    """Returns the output of a new interpreter that runs `script`, errors included."""
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def test_it_holds_types_and_notices():
    package = files("tandem")
    assert (package / "py.typed").is_file()
    assert (package / "torch" / "_native.pyi").is_file()
    notices = (package / "torch" / "THIRD_PARTY_NOTICES").read_text()
    for package_name in ("libabsl-dev", "libasio-dev", "libhwy-dev"):
        assert Path(f"/usr/share/doc/{package_name}/copyright").read_text() in notices
    assert "Wenzel Jakob" in notices  # From the licence of pybind11.


def test_the_import_refuses_another_pytorch():
    output = run_python("import torch; torch.__version__ = '2.99.0+cpu'; import tandem.torch")
    assert f"built for PyTorch {torch.__version__}, but PyTorch 2.99.0+cpu is running" in output


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this PyTorch reads no entry points")
def test_the_name_works_without_an_import():
    script = """
import torch.distributed as dist
dist.init_process_group("tandem", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    assert run_python(script) == "tandem\n"


def test_the_cuda_allocator_is_installed_or_refused():
    output = run_python("import tandem.torch; tandem.torch.use_cuda_allocator(); print('ok')")
    assert output == "ok\n" if torch.backends.cuda.is_built() else "built without CUDA" in output


# Calls the functions that use_cuda_allocator gives to PyTorch, with the signatures that it uses.
CALL_THE_HOOKS = """
import ctypes
from ctypes import c_int, c_size_t, c_void_p
import tandem.torch
hooks = ctypes.CDLL(tandem.torch._native.__file__)
hooks.TandemCudaAllocate.restype = c_void_p
block = c_void_p(hooks.TandemCudaAllocate(c_size_t(1000), c_int(0), c_void_p()))
hooks.TandemCudaRecordStream(block, c_void_p())
print(tandem.torch.cuda_memory_stats()["live_bytes"])
hooks.TandemCudaFree(block, c_size_t(1000), c_int(0), c_void_p())
hooks.TandemCudaEmptyCache()
print(tandem.torch.cuda_memory_stats()["live_bytes"])
"""


def test_the_cuda_hooks_work_on_the_double():
    double = Path(os.environ.get("TANDEM_CUDA_DOUBLE", ""), "libcuda.so.1")
    if not double.exists() or torch.backends.cuda.is_built():
        pytest.skip("needs the CUDA double, and a PyTorch that does not load it too")
    assert run_python(CALL_THE_HOOKS, LD_LIBRARY_PATH=str(double.parent)) == "1000\n0\n"
