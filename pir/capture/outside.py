"""What a function reads besides its arguments. Each read is noted, and a call checks that it would give the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import xxhash

from pir.capture.objects import Array, Dict, Elements, List, Refusal, identity, is_plain, is_tuple, retuple
from pir.dialects.value import Value


def snapshot(x: Any, held: list[Any]) -> Hashable:
    """Differs once `x` has changed. `held` gets the objects that are known by address, which must outlive it."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return x.dtype, x.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
    if type(x) is list or is_tuple(x):
        return type(x), *(snapshot(item, held) for item in x)
    if type(x) is dict:
        return dict, *(snapshot(item, held) for item in x.items())
    if isinstance(x, MethodType | BuiltinMethodType):
        held.append(x)
        return id(x.__self__), id(getattr(x, "__func__", None)), x.__name__
    if isinstance(x, FunctionType):
        held.append(x.__code__)
    held.append(x)
    return identity(x), isinstance(x, FunctionType) and id(x.__code__)


class Guards:
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], Hashable]] = {}
        self._held: list[Any] = []

    def note(self, key: Hashable, read: Callable[[], Any], x: Any) -> None:
        if key not in self._reads:
            self._reads[key] = read, snapshot(x, self._held)

    def hold(self) -> bool:
        try:
            return all(snapshot(read(), []) == seen for read, seen in self._reads.values())
        except (AttributeError, LookupError, ValueError):  # the name is gone
            return False


class Outside:
    def __init__(self) -> None:
        self.guards = Guards()
        self._cells: dict[int, tuple[Any, Any]] = {}

    def attribute(self, owner: Any, name: str, what: str) -> Any:
        return self._read((id(owner), ".", name), functools.partial(getattr, owner, name), what)

    def name(self, function: FunctionType, name: str) -> Any:
        """A variable of the scopes around `function`."""
        names, builtins, free = function.__globals__, function.__builtins__, function.__code__.co_freevars  # type: ignore[attr-defined]
        if name in free and function.__closure__:
            return self.attribute(function.__closure__[free.index(name)], "cell_contents", name)
        if name not in names and name not in builtins:
            raise Refusal(f"name {name!r} is not defined")
        return self._read((id(names), name), lambda: names[name] if name in names else builtins[name], name)

    def _read(self, key: Hashable, read: Callable[[], Any], what: str) -> Any:
        try:
            x = read()
        except (AttributeError, ValueError) as error:
            raise Refusal(f"{what!r} cannot be read: {error}") from None
        self.guards.note(key, read, x)
        return self.taken(x, f"{what!r}, from outside the function")

    def taken(self, x: Any, what: str) -> Any:
        if is_tuple(x):
            return retuple(type(x), [self.taken(item, what) for item in x])
        if type(x) not in (np.ndarray, list, dict) and not isinstance(x, Value):
            return x
        if id(x) not in self._cells:
            cell: Any
            if type(x) is list:
                cell = List(Elements(self.taken(item, what) for item in x), what)
            elif type(x) is dict:
                if not is_plain(tuple(x)):
                    raise Refusal(f"{what}, has keys that are not numbers, strings or tuples")
                cell = Dict({key: self.taken(item, what) for key, item in x.items()}, what)
            else:
                cell = Array(x, what)
            self._cells[id(x)] = x, cell
        return self._cells[id(x)][1]
