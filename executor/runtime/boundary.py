"""Where the caller's arrays enter the interpreter, and where its outputs leave it, on either device.

A program that is native from end to end has `compile/cpu/support/boundary.py` for that. It comes here only with inputs
that need converting, or an explanation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import ALL_KINDS, is_bfloat16, is_complex, is_inexact, kind_of
from pir.base.kernel import Array
from pir.base.ownership import MANY_OUTPUTS, SMALL_OUTPUT, about_fills
from pir.base.ports import Port, show_shape
from pir.errors import InputError, MemoryLimitError, suggestion
from pir.executor.runtime.arrays import TensorArray, new_array
from pir.executor.runtime.device import Device
from pir.executor.runtime.foreign import refuse_mask
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.memory import HOST, Form, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import BORROWED, Buffer, HostBuffer, Owner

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


def check_writable(value: Any, port: Port) -> None:
    """For an input that is written in place, and so can be neither converted nor copied."""
    if not isinstance(value, np.ndarray) and not hasattr(value, "__cuda_array_interface__"):
        found = f"a {type(value).__name__}"
    elif value.dtype != port.dtype:
        found = f"one of {value.dtype}"
    elif isinstance(value, np.ndarray) and not value.flags.writeable:
        found = "a read-only one"
    else:
        return
    raise InputError(f"input {port.name!r} is written in place, so it must be an array of {port.dtype}, not {found}")


def changed_shape(name: str, shape: Sequence[int]) -> InputError:
    return InputError(f"input {name!r} is written in place, but its new value has another shape, {show_shape(shape)}")


def _from_python(value: Any, port: Port) -> np.ndarray:
    refuse_mask(value)
    found = np.asarray(value)
    if hasattr(value, "__array__"):
        return found
    if kind_of(found.dtype) not in ALL_KINDS:
        raise TypeError(f"a {type(value).__name__} that holds something other than numbers")
    if is_complex(found.dtype) and not is_complex(port.dtype):
        raise TypeError("it has complex numbers")
    with np.errstate(all="ignore"):
        array = np.array(value, port.dtype)
    lossless = np.isinf(array) == np.isinf(found) if is_inexact(port.dtype) else array == found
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
    value: Any, port: Port, origin: int, memory: Memory, named: Named, device: Device, frame: Frame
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


def _copied(array: Array, form: Form, origin: int, device: Device, pool: Pool) -> Buffer:
    buffer = pool.take(form, origin)
    device.transfer(buffer.array, array)
    return buffer


ARRAY_OBJECT_BYTES = 160
"""About what NumPy spends on a small array, beside its elements."""


def hand_over(frame: Frame, outputs: Sequence[tuple[int, int, Memory]], device: Device) -> list[Any]:
    """Empties the output slots into arrays that are the caller's for good.

    A block that an output alone owns, and about fills, leaves the pool with it. Anything else is copied.
    """
    pool, results = frame.pool, list[Any]()
    leaving: list[tuple[list[Any], int, Buffer]] = []

    def own(into: list[Any], index: int, handle: tuple[Array, Owner], origin: int, memory: Memory) -> None:
        """Takes over the handle's reference."""
        array, owner = handle
        if not (owner.count == 1 and memory is device.memory and _fills(array, owner)):
            copy = _copied(array, Form(array.shape, array.dtype, device.memory), origin, device, pool)
            owner.release(pool)
            array, owner = copy.array, copy
        assert isinstance(owner, Buffer)
        into[index] = array
        leaving.append((into, index, owner))

    def own_all(items: TensorArray, origin: int, memory: Memory) -> list[Array]:
        """Takes over one reference to `items`. Small elements are copied out, and need no block."""
        tensors: list[Array] = [None] * len(items)
        for index, array in enumerate(items.tensors() if device.memory is HOST else ()):
            if array.nbytes <= SMALL_OUTPUT:
                pool.charge(array.nbytes + ARRAY_OBJECT_BYTES)
                tensors[index] = array.copy()
        large = {index: items[index] for index, array in enumerate(tensors) if array is None}
        items.release(pool)
        for index, handle in large.items():
            own(tensors, index, handle, origin, memory)
        return tensors

    for index, (slot, origin, memory) in enumerate(outputs):
        array, owner = frame.arrays[slot], frame.owners[slot]
        frame.arrays[slot] = frame.owners[slot] = None
        results.append(own_all(array, origin, memory) if isinstance(array, TensorArray) else None)
        if not isinstance(array, TensorArray):
            own(results, index, (array, owner), origin, memory)
    if pool.scratch:
        pool.drop_scratch()
    reserved = pool.context.reserved
    for into, index, buffer in leaving:  # only now, so that all outputs count toward the peak and the limit
        if _is_small(buffer):
            into[index] = into[index].copy()
            buffer.release(pool)
        else:
            into[index] = pool.detach(buffer, into[index])
    if len(leaving) >= MANY_OUTPUTS:
        pool.runtime.expect_to_lose(pool.address, reserved - pool.context.reserved)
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
    return _fills(array, owner) and isinstance(owner, Buffer) and not _is_small(owner)


def _fills(array: Array, owner: Owner) -> bool:
    return isinstance(owner, Buffer) and bool(array.flags.c_contiguous and about_fills(owner.size, array.nbytes))


def _is_small(buffer: Buffer) -> bool:
    return buffer.size <= SMALL_OUTPUT and isinstance(buffer, HostBuffer)
