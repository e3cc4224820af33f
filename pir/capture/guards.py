"""What must hold for a compilation to serve a call, as a flat list of plain records that are checked in order.

Each guard reads one thing and expects something of it. Its owner is a fixed object, or what an earlier guard has found.
For `x * layer.w`, where `layer` is an argument:

    0  GIVEN      -         0     Instance(Layer)
    1  ATTRIBUTE  Found(0)  "w"   ArrayInput(float32, (3, 4), input=1)
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pir.base.callbacks import handle_of
from pir.capture.leaves import dtype_of, fits_64_bits, is_array
from pir.capture.objects import identity, taken_apart
from pir.capture.vectors import columns_of
from pir.capture.weights import SameWeight
from pir.capture.windows import Window, memory_of, window_of
from pir.executor.shortcuts import ABSENT


class Read(enum.Enum):
    GIVEN = "objects[key], of the objects among the arguments"
    ITEM = "owner[key], of an exact dict, list or tuple"
    CELL = "the content of owner.__closure__[key]"
    ATTRIBUTE = "getattr(owner, key)"
    PRESENT = "hasattr(owner, key)"
    OWN = "owner.__dict__[key]"
    MEMBER = "the entry `key` of the first class in owner.__mro__ that has one"
    SUBCLASS = "issubclass(owner, key)"
    APART = "taken_apart(owner)"
    ITSELF = "owner, of which more is expected than an earlier guard did"


@dataclass(frozen=True, slots=True)
class Found:
    """What the guard with this number has read."""

    guard: int


@dataclass(frozen=True, slots=True, eq=False)
class Same:
    """This very object, which may be a `Found`."""

    item: Any


@dataclass(frozen=True, slots=True, eq=False)
class Equal:
    """A number, a string, a tuple of such or a bound method, that nothing tells from `item`."""

    item: Any
    identity: Hashable


@dataclass(frozen=True, slots=True)
class Instance:
    """Any object of exactly this class. Later guards read its parts."""

    cls: type


@dataclass(frozen=True, slots=True)
class Length:
    """A list or a tuple of exactly this class."""

    cls: type
    length: int


@dataclass(frozen=True, slots=True, eq=False)
class Keys:
    """A dict with these keys, in this order."""

    keys: tuple[Any, ...]
    identity: Hashable


@dataclass(frozen=True, slots=True)
class ArrayInput:
    """An array, which is fed to the input with this number. None is any size."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    input: int


@dataclass(frozen=True, slots=True)
class WindowInput:
    """An array that lies just so in another, whose memory is fed to the input with this number."""

    window: Window
    input: int


@dataclass(frozen=True, slots=True)
class NumberInput:
    """A number of exactly this class, which is fed to the input with this number."""

    cls: type
    input: int


@dataclass(frozen=True, slots=True)
class ObjectInput:
    """Any object, which the run is lent through the input with this number."""

    input: int


@dataclass(frozen=True, slots=True)
class VectorInputs:
    """A long list of numbers with this layout, whose columns are fed to the inputs with these numbers."""

    layout: Any
    inputs: range


@dataclass(frozen=True, slots=True)
class Content:
    """An array whose elements the tracer had to know."""

    digest: Hashable


Expected = (
    Same
    | Equal
    | Instance
    | Length
    | Keys
    | ArrayInput
    | WindowInput
    | NumberInput
    | ObjectInput
    | VectorInputs
    | Content
    | SameWeight
)


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    read: Read
    owner: Any
    key: Any
    expected: Expected


def digest(x: Any) -> Hashable:
    """Of an array, or of what an array of objects holds."""
    if type(x) in (list, tuple):
        return type(x), *map(digest, x)
    if type(x) is dict:
        return dict, *map(digest, x.items())
    if not isinstance(x, np.ndarray):
        return identity(x)
    if x.dtype.hasobject:
        return x.dtype, x.shape, digest(x.tolist())
    return x.dtype, x.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)


def member_of(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def fetch(read: Read, owner: Any, key: Any) -> Any:
    if read is Read.ATTRIBUTE:
        return getattr(owner, key)
    if read is Read.PRESENT:
        return hasattr(owner, key)
    if read is Read.MEMBER:
        return member_of(owner, key)
    if read is Read.SUBCLASS:
        return issubclass(owner, key)
    if read is Read.APART:
        return taken_apart(owner)
    if read is Read.ITSELF:
        return owner
    if read is Read.OWN:
        return vars(owner).get(key, ABSENT)
    if read is Read.CELL:
        return owner.__closure__[key].cell_contents
    return owner.get(key, ABSENT) if isinstance(owner, dict) else owner[key]


def meets(x: Any, expected: Expected, found: list[Any]) -> bool:
    if type(expected) is Same:
        item = expected.item
        return x is (found[item.guard] if type(item) is Found else item)
    if type(expected) is Equal:
        return x is expected.item or identity(x) == expected.identity
    if type(expected) is Instance:
        return type(x) is expected.cls
    if type(expected) is SameWeight:
        return expected.is_met_by(x)
    if type(expected) is ArrayInput:
        if not is_array(x) or dtype_of(x) != expected.dtype or x.ndim != len(expected.shape):
            return False
        return x.shape == expected.shape or None in expected.shape
    if type(expected) is WindowInput:
        return window_of(x) == expected.window
    if type(expected) is NumberInput:
        return type(x) is expected.cls and fits_64_bits(x)
    if type(expected) is Length:
        return isinstance(x, list | tuple) and len(x) == expected.length and type(x) is expected.cls
    if type(expected) is Keys:
        return type(x) is dict and identity(tuple(x)) == expected.identity
    if type(expected) is ObjectInput:
        return True
    if type(expected) is VectorInputs:
        return columns_of(expected.layout, x) is not None
    assert type(expected) is Content
    return is_array(x) and isinstance(x, np.ndarray) and digest(x) == expected.digest


def _read(guard: Guard, objects: Sequence[Any], found: list[Any]) -> Any:
    owner = guard.owner
    if guard.read is Read.GIVEN:
        owner = objects
    elif type(owner) is Found:
        owner = found[owner.guard]
    return fetch(guard.read, owner, guard.key)


def found_by(guards: Sequence[Guard], objects: Sequence[Any]) -> list[Any]:
    """What each reads now, whatever it expects."""
    found: list[Any] = []
    for guard in guards:
        try:
            found.append(_read(guard, objects, found))
        except Exception:
            found.append(ABSENT)
    return found


def failures(guards: Sequence[Guard], objects: Sequence[Any], inputs: dict[int, Any]) -> Iterator[int]:
    """The numbers of the guards that do not hold. `inputs` gets what the others feed, by the input's number.

    Under negative numbers it gets the lists, the dicts and the constant arrays, which a write to an argument must not reach.
    """
    found: list[Any] = []
    for guard in guards:
        expected = guard.expected
        try:
            x = _read(guard, objects, found)
            holds = meets(x, expected, found)
        except Exception:  # the next tracing reports it, at the line that reads this
            x, holds = ABSENT, False
        found.append(x)
        if not holds:
            yield len(found) - 1
        elif type(expected) is ArrayInput:
            inputs[expected.input] = x
        elif type(expected) is WindowInput:
            inputs[expected.input] = memory_of(x)
        elif type(expected) is ObjectInput:
            inputs[expected.input] = handle_of(x)
        elif type(expected) is VectorInputs:
            inputs.update(zip(expected.inputs, columns_of(expected.layout, x) or (), strict=True))
        elif type(expected) is NumberInput:
            inputs[expected.input] = np.asarray(x)
        elif type(expected) is Content or (type(expected) is Instance and expected.cls in (list, dict)):
            inputs[-len(found)] = x
