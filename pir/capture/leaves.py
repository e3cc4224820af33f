"""The arrays and numbers that can be a program's inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import named
from pir.capture.objects import NUMBERS, is_numpy_scalar

ARRAYS = (np.ndarray, np.memmap)


def is_array(x: Any) -> bool:
    """Whether `x` is a plain array of NumPy's, or a tensor of another library."""
    cls = type(x)
    if issubclass(cls, np.ndarray | np.generic):
        return cls in ARRAYS
    return hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__")


def is_scalar(x: Any) -> bool:
    return type(x) in NUMBERS or is_numpy_scalar(x)


def fits_64_bits(number: Any) -> bool:
    return type(number) is not int or -(2**63) <= number < 2**63


def dtype_of(array: Any) -> np.dtype[Any]:
    """PyTorch has dtypes of its own, under NumPy's names."""
    dtype = array.dtype
    return dtype if isinstance(dtype, np.dtype) else named(str(dtype).rpartition(".")[2])
