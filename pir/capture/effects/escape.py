"""`pir.call_python`: the way out for what a program cannot do itself."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pir.base import templates
from pir.base.generators import Generators
from pir.base.raising import placed
from pir.building.builder import Builder
from pir.building.tracing import values_in
from pir.capture import guards, users
from pir.capture.effects import calling
from pir.capture.effects import returns as result_types
from pir.capture.effects.packing import Packing
from pir.capture.guards import Guard
from pir.capture.objects import NUMBERS, Array, Dict, Elements, List, Made, Refusal, Scalar, identity, is_tuple, retuple
from pir.capture.tracer import Tracer
from pir.errors import InputError, RunError

COMPARED_BYTES = 64 << 10
"""An array from outside of up to this size is compared after a call. A larger one is read-only during it."""


def call_python(function: Callable[..., Any], /, *args: Any, returns: Any = None, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`. In a jit function, Python makes this call whenever a run gets here.

    `returns` is the result's type: a class of numbers such as `float` or `np.int32`, any array of the right dtype and
    rank, or a tuple, list or dict of those. With None, the result is dropped.
    """
    if any(True for _ in values_in((args, kwargs))):
        raise InputError("call_python takes a builder's values only inside a jit function", Builder().place)
    expected, result = result_types.expected_of(returns), function(*args, **kwargs)
    try:
        arrays = iter([*result_types.arrays_of(expected, result, calling.name_of(function))])
    except (TypeError, OverflowError) as error:
        raise placed(error, Builder().place) from None

    def converted(leaf: result_types.Leaf) -> Any:
        x = next(arrays)
        return x.copy() if leaf.cls is np.ndarray else x.item() if leaf.cls in NUMBERS else x[()]

    return result_types.mapped(converted, expected)


def traced(t: Tracer, function: Any, /, *args: Any, returns: Any = None, **kwargs: Any) -> Any:
    """The rule for `call_python`."""
    return t.each_inside(lambda returns: called(t, function, args, kwargs, example_of(t, returns)), returns)


def example_of(t: Tracer, x: Any) -> Any:
    if isinstance(x, Array):
        return np.empty((0,) * x.ndim, x.dtype)
    if isinstance(x, Scalar):
        return x.cls
    content = t.read(x) if isinstance(x, List | Dict) else x
    if type(content) is dict:
        return {key: example_of(t, item) for key, item in content.items()}
    if type(content) is Elements or is_tuple(x):
        return retuple(list if isinstance(x, List) else type(x), [example_of(t, item) for item in content])
    if isinstance(x, Made):
        raise Refusal("`returns` takes classes of numbers, arrays, and containers of those whose length is known")
    return x


def called(t: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Any:
    if not callable(function) and not isinstance(function, Made):
        raise TypeError(f"call_python takes a function first, and not a {type(function).__name__}")
    expected, name, call = result_types.expected_of(example), calling.name_of(function), calling.caller(t)
    packing = Packing(t, lends=True)
    template = "apply", "tuple", packing.add(function), packing.arguments(args, kwargs)
    real = "apply", "list", *packing.real
    reaches_outside = not _is_librarys(function) or len(packing.real) > (not isinstance(function, type))
    if reaches_outside:
        packing.refuse_stale(name)
    # By the end of the tracing, these lists have all that the function reads.
    read, labels = (t.outside.guards, t.outside.labels) if reaches_outside else ([], [])
    given = "apply", "list", *map(packing.outside, t.outside.objects if reaches_outside else ())

    def run(generators: Generators | None, operands: list[Any]) -> list[np.ndarray]:
        function, arguments = copies = templates.built(template, operands)
        theirs = {*map(id, templates.built(real, operands))}
        before = _fingerprint(copies, theirs)
        with _unchanged(read, labels, templates.built(given, operands), name):
            result = call(function, *arguments)
        if _fingerprint(copies, theirs) != before:
            problem = f"{name} has changed an argument, which is a copy, so the change would be lost"
            raise RunError(f"{problem}; have it return the new value")
        return [*result_types.arrays_of(expected, result, name)]

    return calling.emit(t, name, run, packing.values, expected)


def _is_librarys(function: Any) -> bool:
    """Whether it can reach nothing of the user's but through its arguments."""
    if isinstance(function, users.CACHED):
        function = function.__wrapped__
    is_bound = not isinstance(getattr(function, "__self__", None), ModuleType | None)
    is_users = users.is_known_by_parts(function) or users.is_own_class(function) or users.is_traced(function)
    return not (is_bound or is_users or isinstance(function, Made))


def _fingerprint(x: Any, theirs: Collection[int]) -> Hashable:
    """Of the copies that were made for a call. `theirs` has the addresses of the objects that are no copies."""
    if id(x) in theirs:
        return None
    parts: Any
    if isinstance(x, np.ndarray):
        return guards.digest(x)
    if isinstance(x, tuple | list | set | deque):
        parts = x
    elif isinstance(x, dict):
        parts = [part for pair in x.items() for part in pair]
    elif isinstance(x, MethodType | BuiltinMethodType):
        parts = [x.__self__]
    elif isinstance(x, functools.partial):
        parts = [x.func, x.args, x.keywords]
    elif isinstance(x, FunctionType):
        parts = [x.__defaults__, x.__kwdefaults__, *(cell.cell_contents for cell in x.__closure__ or ())]
    elif users.is_known_by_parts(x):
        parts = [x.__getstate__()]
    else:
        return identity(x)
    inside = {*theirs, id(x)} if type(x) is not tuple else theirs
    return tuple(_fingerprint(part, inside) for part in parts)


@contextmanager
def _unchanged(read: Sequence[Guard], labels: Sequence[str], objects: Sequence[Any], name: str) -> Iterator[None]:
    """The program has taken what it reads from outside for fixed, so a change would not reach it."""
    before = guards.found_by(read, objects)
    marks, locked = [*map(_mark, read, before)], []
    try:
        for x in before:
            if isinstance(x, np.ndarray) and x.nbytes > COMPARED_BYTES and x.flags.writeable:
                with suppress(ValueError):
                    x.flags.writeable = True  # fails for an array that could not be unlocked again
                    locked.append(x)
                    x.flags.writeable = False
        yield
    finally:
        for x in sorted(locked, key=lambda x: x.base is not None):
            x.flags.writeable = True
    for guard, label, mark, x in zip(read, labels, marks, guards.found_by(read, objects), strict=True):
        if _mark(guard, x) != mark:
            problem = f"{name} has changed {label!r}, which the jit function reads from outside once, as it starts"
            raise RunError(f"{problem}; have it return the new value")


def _mark(guard: Guard, x: Any) -> object:
    if isinstance(x, np.ndarray):
        return guards.digest(x) if x.nbytes <= COMPARED_BYTES else (x.shape, x.__array_interface__["data"][0])
    if isinstance(guard.expected, guards.Length | guards.Keys) and isinstance(x, list | tuple | dict):
        return tuple(x) if isinstance(x, dict) else len(x)
    if isinstance(guard.expected, guards.VectorInputs):
        return guards.digest(x)
    return type(x) if isinstance(guard.expected, guards.Instance) else identity(x)
