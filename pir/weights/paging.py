"""Reads arrays that may lie in a mapped file: only while the file is as it was, and without keeping its pages."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator

import numpy as np

from pir.base.mapping import Pages, pages_of
from pir.weights.mapped import WeightsFile

PIECE_BYTES = 4 << 20
_AROUND = 2 << 20
"""The system maps the neighbours of a page that is read, within aligned stretches of at most this size."""

Index = tuple[slice, ...]


def check_file(array: np.ndarray) -> None:
    """Raises `LoadError` if the array lies in a file of weights that has been written to."""
    if isinstance(file := pages_of(array), WeightsFile):
        file.check()


def release(array: np.ndarray) -> None:
    """Lets the mapped pages of an array leave the process. They come back from the file if it is read again."""
    pages: Pages | None = pages_of(array)
    if sys.platform == "win32" or pages is None or not array.size:
        return
    first = np.frombuffer(pages, np.uint8).__array_interface__["data"][0]
    low, high = np.lib.array_utils.byte_bounds(array)
    start, stop = max(low - low % _AROUND - first, 0), min(high + -high % _AROUND - first, len(pages))
    pages.madvise(mmap.MADV_DONTNEED, start, stop - start)


def pieces(array: np.ndarray, axis: int | None = None) -> Iterator[Index]:
    """Indices that cut an array along `axis`, by default its slowest in memory. Each piece is released after its turn."""
    check_file(array)
    if array.nbytes <= PIECE_BYTES:
        yield (slice(None),) * array.ndim
        release(array)
    else:
        if axis is None:
            axis = max(range(array.ndim), key=lambda i: abs(array.strides[i]) if array.shape[i] > 1 else -1)
        step = max(PIECE_BYTES * array.shape[axis] // array.nbytes, 1)
        for start in range(0, array.shape[axis], step):
            index = (*[slice(None)] * axis, slice(start, start + step))
            yield index
            release(array[index])
    check_file(array)


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    for index in pieces(source):
        target[index] = source[index]


def row_major_bytes(array: np.ndarray) -> Iterator[memoryview]:
    """The bytes of an array, a piece at a time."""
    array = array.reshape(-1) if array.flags.c_contiguous else array
    for index in pieces(array, axis=0):
        yield np.ascontiguousarray(array[index]).reshape(-1).view(np.uint8).data
