"""Memory by its address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from pir.executor.abi import WORD

Record = TypeVar("Record", bound=ctypes.Structure)

ALL_MEMORY: Any = (ctypes.c_char * (1 << 62)).from_address(WORD)
"""The byte at `address` is `ALL_MEMORY[address - WORD]`, since a buffer cannot start at 0."""
WORDS = memoryview(ALL_MEMORY).cast("B").cast("q")
_DATA_WORD = object.__basicsize__ // WORD
"""A NumPy array starts with the address of its data. That is part of NumPy's stable C interface."""


def address_of(array: np.ndarray) -> int:
    """Several times as quick as NumPy's own ways to ask."""
    return WORDS[id(array) // WORD - 1 + _DATA_WORD]


def view_at(address: int, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] | None = None) -> Any:
    """An array on memory that something else keeps alive. `strides` are in bytes."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, ALL_MEMORY, address - WORD, strides)


def function_address(library: ctypes.CDLL, name: str) -> int:
    """0 if the library, and those that it links to, lack the function."""
    return ctypes.cast(getattr(library, name, None) or 0, ctypes.c_void_p).value or 0


class Address(int):
    """A pointer with the methods that one of generated code has, for the rules that run on both."""

    __slots__ = ()

    def __getitem__(self, word: int) -> int:
        return WORDS[(self >> 3) + word - 1]

    def __setitem__(self, word: int, value: int) -> None:
        WORDS[(self >> 3) + word - 1] = value

    def at(self, index: int, itemsize: int = WORD) -> Address:
        return Address(self + index * itemsize)

    def record(self, layout: type[Record]) -> Record:
        return layout.from_address(self)
