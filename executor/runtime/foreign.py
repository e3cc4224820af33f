"""Reads the tensors of other libraries, such as PyTorch, JAX and CuPy, without importing any."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from pir.base.dtypes import named

_ON_HOST = (1, 3)
"""DLPack's numbers for the host's plain memory and its pinned memory."""
_UINT, _BFLOAT = 1, 4
"""Two of DLPack's type codes."""
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where the type code lies in what each kind of capsule points to."""
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exportable(tensor: Any) -> Any:
    """The tensor, such that its memory holds its values. PyTorch may keep a negation aside, and tracks gradients."""
    for method in ("detach", "resolve_neg"):
        if hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    return tensor


def refuse_mask(value: Any) -> None:
    """NumPy's conversions drop a mask, also that of an array in a list, and would give the numbers under it."""
    if "numpy.ma" not in sys.modules:
        return
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                refuse_mask(item)
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked elements, which pir would not skip: use its filled() or compressed() method")


def host_array(value: Any) -> np.ndarray | None:
    """An array or a tensor as a NumPy array: a copy only if it lies on a GPU. None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        refuse_mask(value)
        return np.asarray(value)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        return value.get()
    if not hasattr(value, "__dlpack__"):
        return None
    tensor = exportable(value)
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] in _ON_HOST:
        return _from_dlpack(tensor)
    if hasattr(tensor, "cpu"):  # older releases of PyTorch cannot be asked through DLPack for a copy
        return _from_dlpack(tensor.cpu())
    return _from_dlpack(tensor, device="cpu")


def _from_dlpack(tensor: Any, **options: Any) -> np.ndarray:
    try:
        return np.from_dlpack(tensor, **options)
    except (BufferError, RuntimeError) as error:
        return np.from_dlpack(_BitsOfBfloat16(tensor, error), **options).view(named("bfloat16"))


class _BitsOfBfloat16:
    """NumPy refuses a capsule of bfloat16, so this passes it off as one of uint16."""

    def __init__(self, tensor: Any, otherwise: Exception) -> None:
        self.tensor, self.otherwise = tensor, otherwise

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value != _BFLOAT:
            raise self.otherwise
        code.value = _UINT
        return capsule
