"""This machine, as generated code sees it. Finding out needs no LLVM."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import os
import sys

from pir.executor.artifact import Host

_NUMPY = importlib.import_module("numpy._core._multiarray_umath")

FEATURES = {
    "sse3": ("SSE3", ""),
    "ssse3": ("SSSE3", "sse3"),
    "sse4.1": ("SSE41", "ssse3"),
    "sse4.2": ("SSE42", "sse4.1"),
    "popcnt": ("POPCNT", ""),
    "bmi": ("BMI", ""),
    "bmi2": ("BMI2", ""),
    "lzcnt": ("LZCNT", ""),
    "avx": ("AVX", "sse4.2"),
    "f16c": ("F16C", "avx"),
    "fma": ("FMA3", "avx"),
    "avx2": ("AVX2", "avx"),
    "avx512f": ("AVX512F", "avx2 f16c fma"),
    "avx512cd": ("AVX512CD", "avx512f"),
    "avx512dq": ("AVX512DQ", "avx512f"),
    "avx512vl": ("AVX512VL", "avx512f"),
    "avx512bw": ("AVX512BW", "avx512f"),
    "avx512vbmi": ("AVX512VBMI", "avx512bw"),
    "avx512vnni": ("AVX512VNNI", "avx512f"),
    "dotprod": ("ASIMDDP", ""),
}
"""All that code may use beyond the base of x86-64 or of Arm, by LLVM's name: NumPy's name, which asks the CPU itself,
and the features that it builds on."""

BLAS_FUNCTIONS = (
    *(
        name.format(letter)
        for name in ("cblas_{}gemm", "cblas_{}trsm", "cblas_{}trsv", "{}potrf_", "{}gesv_")
        for letter in "sd"
    ),
    "openblas_get_num_threads",
    "openblas_set_num_threads",
)


@functools.cache
def host() -> Host:
    """`PIR_CPU_FEATURES`, such as "-avx512f" or "-avx,-f16c", turns some of the CPU's features off."""
    off = tuple(name.strip()[1:] for name in os.environ.get("PIR_CPU_FEATURES", "").split(",") if "-" in name)
    features: set[str] = set()
    for name, (numpy_name, needs) in FEATURES.items():
        if _NUMPY.__cpu_features__.get(numpy_name) and not name.startswith(off) and features >= {*needs.split()}:
            features.add(name)
    machine = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
    return Host(f"{sys.platform} {machine} {object.__basicsize__}", frozenset(features), openblas()[0])


def shortfall(wanted: Host) -> str:
    """Why code that was made for `wanted` cannot run here; "" if it can."""
    here = host()
    if wanted.system != here.system:
        return "it was compiled for another kind of system"
    if missing := wanted.features - here.features:
        return f"this CPU lacks {', '.join(sorted(missing))}"
    return "it was compiled for another build of NumPy" * (wanted.blas_bits not in (0, here.blas_bits))


@functools.cache
def openblas() -> tuple[int, dict[str, int]]:
    """The width of the integers of NumPy's OpenBLAS, and its functions, whose own names depend on the build."""
    library = numpy_library()
    for prefix, suffix in itertools.product(("scipy_", ""), ("64_", "")):
        found = {f"pir_{name}": address_in(library, f"{prefix}{name}{suffix}") for name in BLAS_FUNCTIONS}
        if all(found.values()):
            return 64 if suffix else 32, found
    return 0, {}


@functools.cache
def numpy_library() -> ctypes.CDLL:
    """It links to BLAS and to the math library, which the interpreter itself may lack."""
    return ctypes.CDLL(_NUMPY.__file__)


def address_in(library: ctypes.CDLL, name: str) -> int:
    """0 if the library, and those that it links to, lack the function."""
    return ctypes.cast(getattr(library, name, None) or 0, ctypes.c_void_p).value or 0


def is_x86() -> bool:
    return host().system.split()[1] in ("x86_64", "amd64", "AMD64")


def vector_bytes() -> int:
    features = host().features
    return 64 if "avx512f" in features else 32 if "avx" in features else 16


def vector_registers() -> int:
    return 16 if is_x86() and "avx512f" not in host().features else 32


def converts_float16() -> bool:
    return "f16c" in host().features or host().system.split()[1].lower() in ("aarch64", "arm64")
