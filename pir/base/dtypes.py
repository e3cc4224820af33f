"""What NumPy does not know of bfloat16, which comes from the ml_dtypes library.

That library is slow to import, so only `named` does it, and only a program that has bfloat16 pays.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

DType = np.dtype[Any]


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


def finfo(dtype: Any) -> np.finfo[Any]:
    if is_bfloat16(np.dtype(dtype)):
        import ml_dtypes

        return ml_dtypes.finfo(dtype)
    return np.finfo(dtype)
