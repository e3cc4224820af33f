"""The step that calls a native function: it lends the inputs, and takes the outputs back."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.sizes import describe
from pir.dialects.types import I64, ArrayType, TensorType, tensor_type
from pir.errors import MemoryLimitError, PirError, RunError
from pir.executor.cpu.emitter import Site, fill_holes
from pir.executor.cpu.layout import DETAIL_WORDS, ArrayData, Context, Header, entry_words
from pir.executor.cpu.region import output_words
from pir.executor.cpu.stash import Stash
from pir.executor.cpu.team import Team
from pir.executor.cpu.tensor import view_at
from pir.executor.frame import Frame, Slots, Step
from pir.executor.instructions import NativeInstruction
from pir.executor.memory import HOST, Form
from pir.executor.pool import Pool
from pir.executor.values import Buffer, Owner, TensorArray

Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
"""The function lets go of the GIL itself. Called this way, an exception that it leaves pending is raised."""


class Program:
    """What all native calls of one executable need. `keep` holds the code and the arrays that `literals` points at."""

    def __init__(
        self,
        literals: Sequence[np.ndarray],
        sites: Sequence[Site],
        origins: Sequence[SSAValue | None],
        team: Team,
        threads: int,
        keep: Any,
    ) -> None:
        self.table = (ctypes.c_int64 * (len(literals) + 1))(*map(HOST.address, literals))
        self.sites, self.origins, self.team, self.threads, self.keep = sites, origins, team, threads, (keep, literals)


def native_step(instruction: NativeInstruction, slots: Slots, program: Program, address: int) -> Step:
    function, literals = Entry(address), ctypes.addressof(program.table)
    inputs = [(slots[value], value, value in instruction.releases) for value in instruction.inputs]
    outputs, position = [], 2 * len(inputs)
    for value in instruction.outputs:
        outputs.append((slots[value], position, _reader(value)))
        position += output_words(value)
    words_type, dying = ctypes.c_int64 * (position + 1), slots.of(instruction.releases)

    def step(frame: Frame) -> None:
        pool, arrays, owners = frame.pool, frame.arrays, frame.owners
        stash = pool.stash
        if stash is None:
            stash = pool.stash = Stash(pool)
        if program.team.threads < program.threads:
            program.team.hire(program.threads)
        lent: list[Owner] = []
        blocks = {
            slot: _array_block(arrays[slot], value, dies, pool, lent)
            for slot, value, dies in inputs
            if type(arrays[slot]) is TensorArray
        }
        arguments: list[int] = []
        for slot, _, _ in inputs:
            owner = blocks[slot][0] if slot in blocks else owners[slot]
            arguments += (id(arrays[slot]), stash.lend(owner))
            lent.append(owner)
        for _, finish in blocks.values():
            finish(stash)
        io, words = words_type(*arguments), stash.words
        words[:3] = (pool.live, pool.peak, program.threads)
        stash.frame, stash.origins = frame, program.origins
        try:
            function(stash.address, literals, io)
        except (PirError, MemoryError) as error:
            op = program.sites[words[Context.SITE] - 1].op
            kind, message = (
                (type(error), error.message) if isinstance(error, PirError) else (MemoryLimitError, "out of memory")
            )
            raise kind(f"{op.name}: {message}", op.place) from None
        finally:
            stash.frame, pool.live, pool.peak = None, words[Context.LIVE], words[Context.PEAK]
        if words[Context.SITE]:
            raise _failure(program.sites[words[Context.SITE] - 1], words)
        assert not words[Context.FAULT], "native code released a buffer twice"

        for slot in dying:
            arrays[slot] = owners[slot] = None
        returned, results, emptied = _Returned(stash), io[:], []
        for owner in lent:
            if isinstance(owner, Buffer) and owner.header and owner.header[Header.COUNT]:
                returned.recall(ctypes.addressof(owner.header))
        for slot, start, read in outputs:
            arrays[slot], owners[slot] = read(results, start, returned, emptied)
        for block in emptied:
            _release_block(block, returned, pool)

    return step


class _Returned(dict[int, Owner]):
    """The owner of each header, taken back from native code when it is first asked for."""

    def __init__(self, stash: Stash) -> None:
        self.stash = stash

    def recall(self, address: int) -> Owner:
        if address not in self:
            self[address] = self.stash.recall(address)
        return self[address]

    __missing__ = recall


def _failure(site: Site, words: Any) -> RunError:
    numbers = iter(words[Context.DETAILS : Context.DETAILS + DETAIL_WORDS])
    details = fill_holes(site.details, lambda _: next(numbers, None))
    return RunError(f"{site.op.name}: {describe(site.message, details)}", site.op.place)


def _tensor(owner: Owner, address: int, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    if isinstance(owner, Buffer):
        return np.ndarray(shape, dtype, owner.raw, address - owner.header[Header.DATA], strides)
    return view_at(address, shape, dtype, strides)


def _reader(value: SSAValue) -> Callable[[list[int], int, _Returned, list[Buffer]], tuple[Any, Owner]]:
    def tensor(words: list[int], start: int, returned: _Returned, _: list[Buffer]) -> tuple[Any, Owner]:
        owner, middle = returned[words[start]], start + 2 + rank
        return _tensor(owner, words[start + 1], words[start + 2 : middle], dtype, words[middle : middle + rank]), owner

    def array(words: list[int], start: int, returned: _Returned, emptied: list[Buffer]) -> tuple[Any, Owner]:
        block = returned[words[start]]
        assert isinstance(block, Buffer) and isinstance(value.type, ArrayType)
        emptied.append(block)
        items = TensorArray(_elements(block, value, returned))
        return items, items

    if isinstance(value.type, ArrayType):
        return array
    rank, dtype = len(tensor_type(value).shape), tensor_type(value).dtype
    return tensor


# Tensor arrays have one form in the interpreter and another in native code, and are copied shallowly between them.


def _entries(block: Buffer) -> np.ndarray:
    words = block.raw.view(I64)
    length, width = words[ArrayData.LENGTH], words[ArrayData.ENTRY_WORDS]
    return words[ArrayData.ENTRIES : ArrayData.ENTRIES + length * width].reshape(length, width)


def _elements(block: Buffer, value: SSAValue, returned: _Returned) -> list[tuple[Any, Owner]]:
    """The elements of a native array, each with a new reference."""
    assert isinstance(value.type, ArrayType)
    entries, dtype, items = _entries(block), value.type.dtype, list[tuple[Any, Owner]]()
    if entries.shape[1] == 1:
        buffer = returned.stash.pool.take(Form((len(entries),), dtype, HOST), value)
        buffer.array[:] = entries.view(dtype)[:, 0]
        items += [(buffer.array[i, ...], buffer) for i in range(len(entries))]
        buffer.count += len(entries)
        buffer.release(returned.stash.pool)
        return items
    for header, address, *shape in entries.tolist():
        owner = returned[header]
        owner.count += 1
        items.append((_tensor(owner, address, shape, dtype, None), owner))
    return items


def _release_block(block: Buffer, returned: _Returned, pool: Pool) -> None:
    if block.count == 1 and (entries := _entries(block)).shape[1] > 1:
        for header in entries[:, 0].tolist():
            returned[header].release(pool)
    block.release(pool)


def _array_block(
    items: TensorArray, value: SSAValue, dies: bool, pool: Pool, lent: list[Owner]
) -> tuple[Buffer, Callable[[Stash], None]]:
    """A native array with its own references to `items`; and the function that, once no count will change any
    more, lends the elements and writes their entries."""
    assert isinstance(value.type, ArrayType)
    element: TensorType = value.type.element
    width = entry_words(len(element.shape)) if items.items else 0
    block = pool.take(Form((ArrayData.ENTRIES + len(items.items) * width,), I64, HOST), value)
    block.array[: ArrayData.ENTRIES] = len(items.items), width
    handles = []
    for index, (array, owner) in enumerate(items.items):
        if width == 1:
            _entries(block).view(element.dtype)[index, 0] = array
            continue
        if array.flags.c_contiguous:
            owner.count += 1
        else:
            owner = pool.take(Form(array.shape, array.dtype, HOST), value)
            np.copyto(owner.array, array)
            array = owner.array
        handles.append((array, owner))
        lent.append(owner)
    if dies:
        items.release(pool)

    def finish(stash: Stash) -> None:
        if handles:
            _entries(block)[:] = [(stash.lend(owner), HOST.address(array), *array.shape) for array, owner in handles]

    return block, finish
