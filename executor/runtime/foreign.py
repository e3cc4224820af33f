"""Reads the tensors of other libraries, such as PyTorch, JAX and CuPy, without importing any."""

from __future__ import annotations

from typing import Any

import numpy as np

_ON_HOST = (1, 3)
"""DLPack's numbers for the host's plain memory and its pinned memory."""


def exportable(tensor: Any) -> Any:
    """The tensor, such that its memory holds its values. PyTorch may keep a negation aside, and tracks gradients."""
    for method in ("detach", "resolve_neg"):
        if hasattr(tensor, method):
            tensor = getattr(tensor, method)()
    return tensor


def host_array(value: Any) -> np.ndarray | None:
    """An array or a tensor as a NumPy array: a copy only if it lies on a GPU. None for anything else."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        return value.get()
    if not hasattr(value, "__dlpack__"):
        return None
    tensor = exportable(value)
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] in _ON_HOST:
        return np.from_dlpack(tensor)
    if hasattr(tensor, "cpu"):  # older releases of PyTorch cannot be asked through DLPack for a copy
        return np.from_dlpack(tensor.cpu())
    return np.from_dlpack(tensor, device="cpu")
