"""Where the caller's arrays enter a run, and where the outputs leave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import is_bfloat16, kind_of
from pir.base.kernel import Array
from pir.base.ports import Port, show_shape
from pir.errors import InputError, MemoryLimitError, suggestion
from pir.executor.artifact import Origin
from pir.executor.runtime.arrays import TensorArray, new_array
from pir.executor.runtime.device import Device
from pir.executor.runtime.foreign import refuse_mask
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import BORROWED, Buffer, Owner

Named = dict[str, tuple[int, str]]
"""The size of each named dimension in this run, and the input that gave it."""


def check_names(given: Any, ports: Sequence[Port]) -> None:
    """Explains why the names of `given` are not those of `ports`."""
    names = [port.name for port in ports]
    if not isinstance(given, Mapping):
        raise InputError(f"inputs go by name, in a dict, not in a {type(given).__name__}; the program takes {names}")
    missing = [port for port in ports if port.name not in given]
    problems = [
        f"there is no input {name!r}{suggestion(str(name), [port.name for port in missing] or names)}"
        for name in given
        if name not in names
    ]
    problems += [f"input {port.name!r} ({port.dtype} {show_shape(port.shape)}) is missing" for port in missing]
    if problems:
        raise InputError("\n".join(problems))


def as_array(value: Any, port: Port, device: Device, what: str = "input") -> Array:
    """An array of the port's dtype. An array must have it already; Python's numbers are converted if nothing is lost."""
    try:
        array = value if type(value) is np.ndarray else device.accept(value)
        if array is None:
            array = _from_python(value, port)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise InputError(f"{what} {port.name!r} cannot be read as a {port.dtype} tensor: {error}") from None
    if array.dtype != port.dtype and array.dtype.newbyteorder() != port.dtype:
        if array.dtype == "V2" and is_bfloat16(port.dtype):  # this is what NumPy's files make of bfloat16
            return array.view(port.dtype)
        raise InputError(f"{what} {port.name!r} has dtype {array.dtype}, but the program takes {port.dtype}")
    return array


def _from_python(value: Any, port: Port) -> np.ndarray:
    refuse_mask(value)
    found = np.asarray(value)
    if hasattr(value, "__array__"):
        return found
    if kind_of(found.dtype) not in "biuf":
        raise TypeError(f"a {type(value).__name__} that holds something other than numbers")
    with np.errstate(all="ignore"):
        array = np.array(value, port.dtype)
    lossless = np.isinf(array) == np.isinf(found) if kind_of(port.dtype) == "f" else array == found
    if not lossless.all():
        raise ValueError("it has a number that the dtype cannot hold")
    return array


def check_shape(shape: tuple[int, ...], port: Port, named: Named, what: str = "input") -> None:
    if port.shape is None or shape == port.shape:
        return
    fits = len(shape) == len(port.shape)
    for size, wanted in zip(shape, port.shape, strict=False):
        if isinstance(wanted, str):
            first, source = named.setdefault(wanted, (size, port.name))
            if fits and first != size:
                raise InputError(
                    f"dimension {wanted!r} is {size} in {what} {port.name!r}, but {first} in {what} {source!r}"
                )
        elif wanted is not None and wanted != size:
            fits = False
    if not fits:
        raise InputError(
            f"{what} {port.name!r} has shape {show_shape(shape)}, but the program takes {show_shape(port.shape)}"
        )


def admit(
    value: Any, port: Port, origin: Origin, memory: Memory, named: Named, device: Device, frame: Frame
) -> tuple[Any, Owner]:
    """Checks an input, and gives its handle. It is borrowed where its layout allows, and else copied into the pool."""

    def tensor(value: Any) -> tuple[Array, Owner]:
        array = as_array(value, port, device)
        check_shape(array.shape, port, named)
        if device.is_usable(array, memory):
            frame.borrowed.append(array)
            BORROWED.count += 1
            return array, BORROWED
        buffer = _copied(array, Form(array.shape, port.dtype, memory), origin, device, frame.pool)
        return buffer.array, buffer

    if not port.is_array:
        return tensor(value)
    items = new_array(frame.pool, port.dtype, memory, origin)
    for item in map(tensor, _sequence(value, port)):
        items.append(item)
        item[1].release(frame.pool)
    return items, items


def copied_in(inputs: Mapping[str, Any], ports: Sequence[Port], device: Device) -> dict[str, Any]:
    """Checked copies, for a run during which the caller may go on to change its arrays."""
    check_names(inputs, ports)
    named: Named = {}

    def copy(value: Any, port: Port) -> Array:
        array = as_array(value, port, device)
        check_shape(array.shape, port, named)
        try:
            return device.copy(array, HOST if isinstance(array, np.ndarray) else device.memory)
        except MemoryError:
            raise MemoryLimitError(f"out of memory: input {port.name!r} cannot be copied") from None

    return {
        port.name: [copy(item, port) for item in _sequence(value, port)] if port.is_array else copy(value, port)
        for port in ports
        for value in [inputs[port.name]]
    }


def _sequence(value: Any, port: Port) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"input {port.name!r} is a sequence: give a list of arrays, not a {type(value).__name__}")
    return value


def _copied(array: Array, form: Form, origin: Origin, device: Device, pool: Pool) -> Buffer:
    buffer = pool.take(form, origin)
    device.transfer(buffer.array, array)
    return buffer


SMALL_OUTPUT = 4096
"""Copying this many bytes out costs less than allocating the block again in the next run."""
MANY_OUTPUTS = 4
ARRAY_OBJECT_BYTES = 160
"""About what NumPy spends on a small array, beside its elements."""


def hand_over(frame: Frame, outputs: Sequence[tuple[int, Origin, Memory]], device: Device) -> list[Any]:
    """Empties the output slots into arrays that are the caller's for good.

    A block that an output alone owns, and about fills, leaves the pool with it. Anything else is copied.
    """
    pool, leaving = frame.pool, []

    def own(array: Array, owner: Owner, value: Origin, memory: Memory) -> Array:
        """Takes over one reference to `owner`."""
        pool.stash.settle(owner)
        alone = owner.count == 1 and not owner.lent and memory is device.memory
        buffer = owner if alone and isinstance(owner, Buffer) else None
        if buffer is None or not array.flags.c_contiguous or not _about_fills(array, buffer):
            buffer = _copied(array, Form(array.shape, array.dtype, device.memory), value, device, pool)
            owner.release(pool)
            array = buffer.array
        leaving.append(buffer)
        return array.copy() if _is_small(array, buffer) or not _is_writable(array) else array

    def own_all(items: TensorArray, value: Origin, memory: Memory) -> list[Array]:
        """Takes over one reference to `items`. Small elements are copied out, and need no block."""
        tensors: list[Array] = [None] * len(items)
        for index, array in enumerate(items.tensors() if device.memory is HOST else ()):
            if array.nbytes <= SMALL_OUTPUT:
                pool.charge(array.nbytes + ARRAY_OBJECT_BYTES)
                tensors[index] = array.copy()
        large = {index: items[index] for index, array in enumerate(tensors) if array is None}
        items.release(pool)
        for index, (array, owner) in large.items():
            tensors[index] = own(array, owner, value, memory)
        return tensors

    results = []
    for slot, value, memory in outputs:
        array, owner = frame.arrays[slot], frame.owners[slot]
        frame.arrays[slot] = frame.owners[slot] = None
        if isinstance(array, TensorArray):
            results.append(own_all(array, value, memory))
        else:
            results.append(own(array, owner, value, memory))
    if pool.scratch:
        pool.drop_scratch()
    for buffer in leaving:  # only now, so that all outputs count toward the peak and the limit
        if _is_small(buffer.raw, buffer):
            buffer.release(pool)
        else:
            pool.detach(buffer)
    if len(leaving) >= MANY_OUTPUTS:
        pool.expect_to_lose(leaving)
    return results


def copied_out(parts: Sequence[Array | TensorArray], device: Device, pool: Pool) -> list[Any]:
    """Copies that are the caller's for good. Large ones count toward the peak and the limit until they leave."""

    def copy(array: Array) -> Array:
        return array.copy() if device.memory is HOST else device.copy(array, device.memory)

    nbytes = 0
    for part in parts:
        nbytes += sum(x.nbytes for x in part.tensors()) if isinstance(part, TensorArray) else part.nbytes
    if nbytes > SMALL_OUTPUT:
        pool.charge(nbytes)
        pool.drop_scratch()
    return [[*map(copy, part.tensors())] if isinstance(part, TensorArray) else copy(part) for part in parts]


def can_leave(array: Array, owner: Owner) -> bool:
    """Whether `hand_over` would let this very block go, if nothing else held it."""
    if not isinstance(owner, Buffer) or owner.lent or _is_small(array, owner):
        return False
    return bool(array.flags.c_contiguous) and _about_fills(array, owner) and _is_writable(array)


def _about_fills(array: Array, buffer: Buffer) -> bool:
    return buffer.size <= array.nbytes + array.nbytes // 3 + SMALL_OUTPUT


def _is_small(array: Array, buffer: Buffer) -> bool:
    return buffer.size <= SMALL_OUTPUT and isinstance(array, np.ndarray)


def _is_writable(array: Array) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable
