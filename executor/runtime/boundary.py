"""Where the caller's arrays enter a run, and where the outputs leave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.kernel import Array
from pir.errors import InputError, suggestion
from pir.executor.device import Device
from pir.executor.runtime.frame import Frame
from pir.executor.runtime.memory import Form, Memory
from pir.executor.runtime.pool import Pool
from pir.executor.runtime.values import BORROWED, Buffer, Owner, TensorArray
from pir.ports import Port, show_shape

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
        raise InputError(f"{what} {port.name!r} has dtype {array.dtype}, but the program takes {port.dtype}")
    return array


def _from_python(value: Any, port: Port) -> np.ndarray:
    found = np.asarray(value)
    if hasattr(value, "__array__"):
        return found
    if found.dtype.kind not in "biuf":
        raise TypeError(f"a {type(value).__name__} that holds something other than numbers")
    with np.errstate(all="ignore"):
        array = np.array(value, port.dtype)
    lossless = np.isinf(array) == np.isinf(found) if port.dtype.kind == "f" else array == found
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


def admit(value: Any, port: Port, argument: SSAValue, named: Named, device: Device, frame: Frame) -> tuple[Any, Owner]:
    """Checks an input, and gives its handle. It is borrowed where its layout allows, and else copied into the pool."""
    if not port.is_array:
        return _admit_tensor(value, port, argument, named, device, frame)
    if not isinstance(value, list | tuple):
        raise InputError(f"input {port.name!r} is a sequence: give a list of arrays, not a {type(value).__name__}")
    items = TensorArray([_admit_tensor(item, port, argument, named, device, frame) for item in value])
    return items, items


def _admit_tensor(
    value: Any, port: Port, argument: SSAValue, named: Named, device: Device, frame: Frame
) -> tuple[Array, Owner]:
    array, memory = as_array(value, port, device), device.memory_of(argument)
    check_shape(array.shape, port, named)
    if device.is_usable(array, memory):
        frame.borrowed.append(array)
        return array, BORROWED
    buffer = _copied(array, Form(array.shape, port.dtype, memory), argument, device, frame.pool)
    return buffer.array, buffer


def _copied(array: Array, form: Form, origin: SSAValue, device: Device, pool: Pool) -> Buffer:
    buffer = pool.take(form, origin)
    device.transfer(buffer.array, array)
    return buffer


SMALL_OUTPUT = 4096
"""Copying this many bytes out costs less than allocating the block again in the next run."""


def hand_over(frame: Frame, outputs: Sequence[tuple[SSAValue, int]], device: Device) -> list[Any]:
    """Empties the output slots into arrays that are the caller's for good.

    A block that an output alone owns, and about fills, leaves the pool with it. Anything else is copied.
    """
    pool, leaving = frame.pool, []

    def own(array: Array, owner: Owner, value: SSAValue, memory: Memory) -> Array:
        """Takes over one reference to `owner`."""
        buffer = owner if isinstance(owner, Buffer) and owner.count == 1 and memory is device.memory else None
        if buffer is None or not array.flags.c_contiguous or not _about_fills(array, buffer):
            buffer = _copied(array, Form(array.shape, array.dtype, device.memory), value, device, pool)
            owner.release(pool)
            array = buffer.array
        leaving.append(buffer)
        return array.copy() if _is_small(array, buffer) or not _is_writable(array) else array

    results = []
    for value, slot in outputs:
        array, owner, memory = frame.arrays[slot], frame.owners[slot], device.memory_of(value)
        frame.arrays[slot] = frame.owners[slot] = None
        if isinstance(array, TensorArray):
            items = array.copy().items
            array.release(pool)
            results.append([own(*item, value, memory) for item in items])
        else:
            results.append(own(array, owner, value, memory))
    for buffer in leaving:  # only now, so that all outputs count toward the peak and the limit
        if _is_small(buffer.raw, buffer):
            buffer.release(pool)
        else:
            pool.detach(buffer)
    return results


def _about_fills(array: Array, buffer: Buffer) -> bool:
    return buffer.size <= array.nbytes + array.nbytes // 3 + SMALL_OUTPUT


def _is_small(array: Array, buffer: Buffer) -> bool:
    return buffer.size <= SMALL_OUTPUT and isinstance(array, np.ndarray)


def _is_writable(array: Array) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable
