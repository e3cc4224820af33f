"""How a program's inputs and outputs are described."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

MAX_RANK = 32


@dataclass(frozen=True)
class Port:
    """An input or an output.

    A size in `shape` is an int, a name, or None; `shape` is None where the rank is unknown.
    Where `is_array` is set, the value is a list of tensors, and `shape` is that of each.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]
    is_array: bool = False


def show_shape(shape: Sequence[Any] | None) -> str:
    return "of any rank" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def is_position(x: object) -> TypeGuard[int]:
    """Whether `x` picks an input or a parameter by its number."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool)
