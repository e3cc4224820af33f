"""Tensors and tensor arrays as they cross between the interpreter and native code.

A tensor crosses as it is. An array has one form on each side, and is copied without its elements' bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.types import I64, DType
from pir.executor.compile.cpu.arrays import element_type
from pir.executor.compile.cpu.tensor import view_at
from pir.executor.runtime.cpu.layout import ArrayData, Header, entry_words
from pir.executor.runtime.cpu.stash import Stash
from pir.executor.runtime.memory import HOST, Form
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import Buffer, Owner, TensorArray

Handle = tuple[Any, Owner]


def _entries(block: Buffer) -> np.ndarray:
    words = block.raw.view(I64)
    length, width = words[ArrayData.LENGTH], words[ArrayData.ENTRY_WORDS]
    return words[ArrayData.ENTRIES : ArrayData.ENTRIES + length * width].reshape(length, width)


class OutgoingArray:
    """A native copy of an array, with its own references to the elements."""

    def __init__(self, array: TensorArray, value: SSAValue, pool: Pool) -> None:
        element, items = element_type(value), array.items
        width = entry_words(len(element.shape)) if items else 0
        self.block = pool.take(Form((ArrayData.ENTRIES + len(items) * width,), I64, HOST), value)
        self.block.array[: ArrayData.ENTRIES] = len(items), width
        self.elements: list[Handle] = []
        if width == 1:
            _entries(self.block).view(element.dtype)[:, 0] = [x for x, _ in items]
            return
        for x, owner in items:
            if x.flags.c_contiguous:
                owner.count += 1
                self.elements.append((x, owner))
            else:
                buffer = pool.take(Form(x.shape, x.dtype, HOST), value)
                np.copyto(buffer.array, x)
                self.elements.append((buffer.array, buffer))

    def lend(self, stash: Stash) -> list[int]:
        """Lends the elements, whose counts must not change any more, and gives their headers."""
        headers = [stash.lend(owner) for _, owner in self.elements]
        if headers:
            pairs = zip(headers, self.elements, strict=True)
            _entries(self.block)[:] = [(header, HOST.address(x), *x.shape) for header, (x, _) in pairs]
        self.elements = []
        return headers


class Incoming(dict[int, Owner]):
    """What one native call gives back: the owner of each header, recalled when it is first asked for."""

    def __init__(self, stash: Stash) -> None:
        self.stash = stash
        self.blocks: list[Buffer] = []

    def __missing__(self, header: int) -> Owner:
        owner = self[header] = self.stash.recall(header)
        return owner

    def recall_live(self, headers: Sequence[int]) -> None:
        """Takes back the inputs that the call did not free."""
        lent = self.stash.lent
        for header in headers:
            if header in lent and lent[header].header[Header.COUNT]:
                self.__missing__(header)

    def tensor(self, header: int, address: int, shape: list[int], dtype: DType, strides: list[int] | None) -> Handle:
        owner = self[header]
        if 0 in shape:
            return np.empty(shape, dtype), owner
        if isinstance(owner, Buffer):
            return np.ndarray(shape, dtype, owner.raw, address - owner.header[Header.DATA], strides), owner
        return view_at(address, shape, dtype, strides), owner

    def array(self, header: int, value: SSAValue) -> Handle:
        block, dtype, pool = self[header], element_type(value).dtype, self.stash.pool
        assert isinstance(block, Buffer)
        self.blocks.append(block)
        entries = _entries(block)
        if entries.shape[1] == 1 and len(entries):  # scalars, which one buffer holds
            buffer = pool.take(Form((len(entries),), dtype, HOST), value)
            buffer.array[:], buffer.count = entries.view(dtype)[:, 0], len(entries)
            array = TensorArray([(buffer.array[i, ...], buffer) for i in range(len(entries))])
        else:
            array = TensorArray([self.tensor(row[0], row[1], row[2:], dtype, None) for row in entries.tolist()]).copy()
        return array, array

    def release_arrays(self) -> None:
        """Releases the native arrays, now that the interpreter has its own."""
        pool = self.stash.pool
        for block in self.blocks:
            if block.count == 1 and (entries := _entries(block)).shape[1] > 1:
                for header in entries[:, 0].tolist():
                    self[header].release(pool)
            block.release(pool)
