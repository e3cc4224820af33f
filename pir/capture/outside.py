"""What a function reads besides its arguments. Each read is noted, and a call checks that it would give the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import xxhash

from pir.building.state import State
from pir.capture import boundary, states
from pir.capture.objects import Array, Dict, Elements, List, Refusal, Stateful, identity, is_plain, is_tuple, retuple
from pir.dialects.building.value import Value
from pir.errors import InputError

if TYPE_CHECKING:
    from pir.capture.flow import Flow

Read = Callable[[], Any]
_CHANGEABLE = (np.ndarray, list, tuple, dict, FunctionType)
_GONE = (AttributeError, LookupError, ValueError, InputError, RecursionError)


def snapshot(x: Any, held: list[Any]) -> Hashable:
    """Differs once `x` has changed. `held` gets the objects that are known by address, which must outlive it."""
    if type(x) in boundary.ARRAYS and not x.dtype.hasobject and _can_change(x):
        return x.dtype, x.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
    if type(x) is list or is_tuple(x):
        return type(x), *(snapshot(item, held) for item in x)
    if type(x) is dict:
        return dict, *(snapshot(item, held) for item in x.items())
    held.append(x)
    if isinstance(x, MethodType | BuiltinMethodType):
        return id(x.__self__), id(getattr(x, "__func__", None)), x.__name__
    if isinstance(x, FunctionType):
        held.append(x.__code__)
    return identity(x), isinstance(x, FunctionType) and id(x.__code__)


def _can_change(x: np.ndarray) -> bool:
    return x.flags.writeable or x.base is not None


class Guards:
    """A read is a constant of the program until it has changed once. From then on it is an input, if it can be one."""

    def __init__(self) -> None:
        self._constants: dict[Hashable, tuple[Read, Hashable, Any]] = {}
        self._inputs: dict[Hashable, tuple[Read, Hashable]] = {}
        self._held: list[Any] = []

    def note(self, key: Hashable, read: Read, x: Any, is_input: bool = False) -> None:
        if is_input:
            self._inputs[key] = read, boundary.outline(x, [])
            self.keep(x)
        elif key not in self._constants:
            self._constants[key] = read, snapshot(x, self._held), _CHANGEABLE if isinstance(x, _CHANGEABLE) else x

    def keep(self, x: Any) -> None:
        """Keeps alive what the outline of `x` knows by address."""
        if isinstance(x, tuple | list | dict):
            for item in x.items() if isinstance(x, dict) else x:
                self.keep(item)
        if isinstance(boundary.outline(x, []), int):
            self._held.append(x)

    def inputs(self) -> list[Any] | None:
        """The arrays for the reads that are inputs; or None, if the compilation no longer serves."""
        inputs: list[Any] = []
        try:
            if all(_holds(*entry) for entry in self._constants.values()):
                if all(boundary.outline(read(), inputs) == seen for read, seen in self._inputs.values()):
                    return inputs
        except _GONE:
            pass
        return None

    def changing(self) -> frozenset[Hashable]:
        return frozenset([*self._inputs, *(key for key, entry in self._constants.items() if not _holds(*entry))])


def _holds(read: Read, seen: Hashable, fixed: Any) -> bool:
    """`fixed` is the object that was read, if its snapshot cannot change."""
    try:
        return (x := read()) is fixed or snapshot(x, []) == seen
    except _GONE:
        return False


class Outside:
    def __init__(self, flow: Flow, changing: frozenset[Hashable]) -> None:
        self.flow, self.changing = flow, changing
        self.guards = Guards()
        self.names: list[str] = []
        """Those of the program's inputs."""
        self.states: list[Stateful] = []
        self._cells: dict[int, tuple[Any, Any]] = {}
        self._inputs: dict[Hashable, Any] = {}

    def attribute(self, owner: Any, name: str, what: str) -> Any:
        return self._read((id(owner), ".", name), functools.partial(getattr, owner, name), what)

    def name(self, function: FunctionType, name: str) -> Any:
        """A variable of the scopes around `function`."""
        names, builtins, free = function.__globals__, cast(Any, function).__builtins__, function.__code__.co_freevars
        if name in free and function.__closure__:
            return self.attribute(function.__closure__[free.index(name)], "cell_contents", name)
        if name not in names and name not in builtins:
            raise Refusal(f"name {name!r} is not defined")
        return self._read((id(names), name), lambda: names[name] if name in names else builtins[name], name)

    def _read(self, key: Hashable, read: Read, name: str) -> Any:
        if key in self._inputs:
            return self._inputs[key]
        try:
            x = read()
        except (AttributeError, ValueError) as error:
            raise Refusal(f"{name!r} cannot be read: {error}") from None
        self.guards.note(key, read, x, key in self.changing)
        what = f"{name!r}, from outside the function"
        return self._inputs.setdefault(key, self.input(x, name, what)) if key in self.changing else self.taken(x, what)

    def input(self, x: Any, name: str, what: str) -> Any:
        """What stands for `x`, with an input of the program for each of its arrays and numbers."""
        return boundary.add_inputs(self.flow, x, name, self.names, what, lambda other: self.taken(other, what))

    def taken(self, x: Any, what: str) -> Any:
        """What stands for `x`, as a constant."""
        if is_tuple(x):
            return retuple(type(x), [self.taken(item, what) for item in x])
        if type(x) not in (*boundary.ARRAYS, list, dict) and not isinstance(x, Value | State):
            return x
        if id(x) not in self._cells:
            cell: Any
            if isinstance(x, State):
                self.states.append(cell := states.opened(self.flow, x, self.states))
            elif type(x) is list:
                cell = List(Elements(self.taken(item, what) for item in x), what)
            elif type(x) is dict:
                if not is_plain(tuple(x)):
                    raise Refusal(f"{what}, has keys that are not numbers, strings or tuples")
                cell = Dict({key: self.taken(item, what) for key, item in x.items()}, what)
            else:
                cell = Array(x if isinstance(x, Value) else np.asarray(x), what)
            self._cells[id(x)] = x, cell
        return self._cells[id(x)][1]
