"""Compiles CUDA C++, and keeps the result on disk. This needs the NVRTC library, but no GPU."""

from __future__ import annotations

from cupy.cuda import nvrtc

from pir.errors import InputError, RunError
from pir.executor.store import cache

OPTIONS = ("--std=c++17", "--fmad=false")
"""Without contraction, `a * b + c` rounds twice, as it does in the reference kernels."""


def target(architecture: int) -> str:
    """What NVRTC is asked for: machine code for an architecture such as 90, or PTX for one that is newer than NVRTC."""
    supported, version = nvrtc.getSupportedArchs(), nvrtc.getVersion()[0]
    if architecture < min(supported):
        advice = 'uninstall the packages of the cuda13 extra, and pip install ".[cuda12]", whatever nvidia-smi shows'
        raise InputError(
            f"this GPU has compute capability {architecture / 10}, but NVRTC {version} needs {min(supported) / 10} "
            f"or more: {advice if version > 12 else 'use a newer GPU, or the cpu device'}"
        )
    known = max(n for n in supported if n <= architecture)
    return f"{'sm' if known == architecture else 'compute'}_{known}"


def compile_kernel(source: str, target: str) -> bytes:
    """Machine code; or PTX, which the driver finishes."""
    options = [*OPTIONS, f"--gpu-architecture={target}"]
    key = cache.key("nvrtc", nvrtc.getVersion(), options, source.encode())
    if (code := cache.read(key)) is not None:
        return code
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        code = nvrtc.getCUBIN(program) if target.startswith("sm") else nvrtc.getPTX(program) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RunError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    cache.write(key, code)
    return code
