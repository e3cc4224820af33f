"""Compiles CUDA C++. This needs the NVRTC library, but no GPU."""

from __future__ import annotations

from cupy.cuda import nvrtc

from pir.errors import RunError

OPTIONS = ("--std=c++17", "--fmad=false")
"""Without contraction, `a * b + c` rounds twice, as it does in the reference kernels."""


def compile_kernel(source: str, architecture: int) -> bytes:
    """Machine code for an architecture such as 90; or PTX, which the driver finishes, for one that NVRTC lacks."""
    known = max((n for n in nvrtc.getSupportedArchs() if n <= architecture), default=architecture)
    exact = known == architecture
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={'sm' if exact else 'compute'}_{known}"])
        return nvrtc.getCUBIN(program) if exact else nvrtc.getPTX(program) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RunError(f"NVRTC cannot compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
