"""What the tests of the CUDA device share."""

import numpy as np
import pytest
from emulated_gpu import COMPILER, EmulatedGpu
from support import has_gpu

import pir
from pir.executor.cuda import device

F32, I64 = np.float32, np.int64
real = pytest.mark.skipif(not has_gpu(), reason="needs CuPy and a GPU")


def nvrtc_module():
    nvrtc = pytest.importorskip("pir.executor.cuda.nvrtc", reason="needs CuPy")
    try:
        nvrtc.nvrtc.getVersion()
    except (RuntimeError, OSError):
        pytest.skip("needs the NVRTC library")
    return nvrtc


def check_with_nvrtc(source):
    nvrtc = nvrtc_module()
    ptx = nvrtc.compile_kernel(source, nvrtc.target(1000))  # no such GPU, so this stops at PTX
    assert b".entry " in ptx
    # NVRTC takes a pointer that is made from an integer for one to global memory, which g++ would never show.
    assert b"cvta.shared" not in ptx


@pytest.fixture
def emulated(monkeypatch):
    """Afterwards, NVRTC compiles each kernel that the test has generated, where it is installed."""
    if COMPILER is None:
        pytest.skip("the emulated GPU needs a g++ for this architecture")
    gpu = EmulatedGpu()
    monkeypatch.setattr(device, "open_gpu", lambda: gpu)
    yield gpu
    try:
        for source in gpu.sources:
            check_with_nvrtc(source)
    except pytest.skip.Exception:
        pass


@pytest.fixture(params=["emulated", pytest.param("real", marks=real)])
def gpu(request):
    return request.getfixturevalue("emulated") if request.param == "emulated" else device.open_gpu()


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def program_of(function, inputs, dynamic=False):
    b = pir.Builder()
    values = [b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in inputs.items()]
    results = function(b, *values)
    return b.build(*(results if isinstance(results, tuple | list) else [results]))
