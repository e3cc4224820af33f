"""The table of dtypes, and what NumPy does not know of them.

bfloat16 comes from ml_dtypes. That library is slow to import, so only `named` does it, and only a program that has bfloat16 pays.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]


class Row(NamedTuple):
    name: str
    """In NumPy."""
    short: str
    """In the text format."""
    kind: str
    """NumPy's letter."""
    dlpack: int
    """DLPack's type code."""
    safetensors: str
    """Empty if that format lacks it."""
    part: str = ""
    """Of a complex number, the dtype of the real and the imaginary part."""


TABLE = {
    row.name: row
    for row in (
        Row("bool", "i1", "b", 6, "BOOL"),
        *(Row(f"int{bits}", f"i{bits}", "i", 0, f"I{bits}") for bits in (8, 16, 32, 64)),
        *(Row(f"uint{bits}", f"ui{bits}", "u", 1, f"U{bits}") for bits in (8, 16, 32, 64)),
        *(Row(f"float{bits}", f"f{bits}", "f", 2, f"F{bits}") for bits in (16, 32, 64)),
        Row("bfloat16", "bf16", "f", 4, "BF16"),
        Row("complex64", "c64", "c", 5, "C64", "float32"),
        Row("complex128", "c128", "c", 5, "", "float64"),
    )
}
"""Every dtype that pir has."""
ALL_KINDS = "".join(dict.fromkeys(row.kind for row in TABLE.values()))


@functools.lru_cache(64)
def named(name: str) -> DType:
    """`np.dtype(name)`, for "bfloat16" too."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def spelling(dtype: DType) -> str:
    """What `named` reads back."""
    return "bfloat16" if is_bfloat16(dtype) else dtype.str


@functools.lru_cache(64)
def usual(dtype: DType) -> DType:
    """The very object that NumPy's new arrays of this dtype have, in this machine's byte order."""
    return named(dtype.name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Whether it is one of the floats of 16 bits, which are computed in float32 and rounded."""
    return dtype.itemsize == 2 and kind_of(dtype) == "f"


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind, but "f" for bfloat16, which NumPy takes for raw bytes."""
    kind = dtype.kind
    return "f" if kind == "V" and is_bfloat16(dtype) else kind


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or a complex number, and so has gradients."""
    return kind_of(dtype) in "fc"


def part_dtype(dtype: DType) -> DType:
    """That of the real part."""
    return named(TABLE[dtype.name].part) if is_complex(dtype) else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex dtype that holds `dtype`."""
    return np.result_type(np.float32 if is_half(dtype) else dtype, np.complex64)


def as_pairs(array: Any) -> Any:
    """A view of complex numbers that has their two parts on a new last axis."""
    return array[..., None].view(part_dtype(array.dtype))


def from_pairs(array: Any) -> Any:
    """Undoes `as_pairs`. The last axis must be contiguous."""
    return array.view(complex_dtype(array.dtype))[..., 0]


def finfo(dtype: Any) -> np.finfo[Any]:
    if is_bfloat16(np.dtype(dtype)):
        import ml_dtypes

        return ml_dtypes.finfo(dtype)
    return np.finfo(dtype)
