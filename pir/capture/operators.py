"""Python's operators, truth and subscripts, on any objects."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pir.capture import (
    arrays,
    blends,
    complexes,
    containers,
    destinations,
    fixing,
    keys,
    lists,
    members,
    numbers,
    origins,
)
from pir.capture.flow import Truth
from pir.capture.instances import Record
from pir.capture.library import definition_for, dicts, sequences, sets
from pir.capture.objects import (
    PLAIN,
    Array,
    Cell,
    Container,
    Counter,
    Deque,
    Dict,
    Elements,
    List,
    Made,
    Refusal,
    Row,
    Scalar,
    Set,
    Walk,
    class_of,
    is_number,
    is_numpy,
    is_plain,
    is_tuple,
)
from pir.capture.tracer import Tracer
from pir.capture.views import Flat
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL

_MOST_BITS = 1 << 16
_ONLY_THEMSELVES = (ModuleType, FunctionType, np.ufunc)
"""An object of these classes equals no other."""


def as_object(truth: Truth) -> Any:
    return Scalar(truth, True) if isinstance(truth, Value) else bool(truth)


def as_truth(x: Any) -> Truth:
    return x.value if isinstance(x, Scalar) else x


def negated(truth: Truth) -> Truth:
    return ~truth if isinstance(truth, Value) else not truth


def truth(flow: Tracer, x: Any) -> Truth:
    def of(x: Any) -> Any:
        if isinstance(x, Array):
            content = flow.read(x)
            if isinstance(content, np.ndarray):
                return bool(content)
            if x.ndim:
                message = "ValueError: only an array of one element has a truth; use .any() or .all()"
                flow.require(content.size == 1 if content.size else flow.b.count(content) == 1, message)
            x = Scalar(content.any() if x.ndim else content, False)
        if isinstance(x, Scalar):
            return as_object(x.value.astype(BOOL))
        if (method := members.special(flow, x, "__bool__") or members.special(flow, x, "__len__")) is not None:
            return as_object(truth(flow, flow.call(method, x)))
        if isinstance(x, Container) or (isinstance(x, Walk) and x.unused is None):
            return as_object(containers.length(flow, x) != 0)
        if is_plain(x) or is_tuple(x) or isinstance(x, Made | FunctionType | ModuleType):
            return bool(x)
        return flow.truth_of_other(x)

    return as_truth(flow.each(of, x))


def unary(flow: Tracer, op: Callable[..., Any], x: Any) -> Any:
    if (method := members.special(flow, x, members.name_of(op))) is not None:
        return flow.call(method, x)
    if is_plain(x) and not is_numpy(x):
        return op(x)
    if is_numpy(x):
        return arrays.operate(flow, op, x)
    if not is_number(x):
        raise Refusal(f"this operator is not supported on a {class_of(x).__name__}")
    return (complexes if class_of(x) is complex else numbers).unary(flow, op, x)


def binary(flow: Tracer, op: Callable[..., Any], x: Any, y: Any) -> Any:
    return members.operate(flow, op, x, y, lambda: _builtin_binary(flow, op, x, y))


def _builtin_binary(flow: Tracer, op: Callable[..., Any], x: Any, y: Any) -> Any:
    listed = [n for n in (x, y) if isinstance(n, List) or is_tuple(n)]
    repeats = op is operator.mul and len(listed) == 1 and not isinstance(x, Array) and not isinstance(y, Array)
    for array, other in ((x, y), (y, x)) if op in (operator.eq, operator.ne) else ():
        if is_numpy(array) and (other is None or type(other) is str) and not arrays.is_known(flow, array):
            return _unlike(flow, op, array, other)
    if (is_numpy(x) or is_numpy(y)) and not repeats:
        return arrays.operate(flow, op, x, y)
    if is_plain(x) and is_plain(y):
        if type(x) is int is type(y) and op in (operator.pow, operator.lshift) and abs(x) > 1 and y > _MOST_BITS:
            raise Refusal(numbers.TOO_LARGE)
        if listed and op in numbers.COMPARISONS:
            members.refuse_overrides(flow, tuple(map(tuple, listed)), members.COMPARISONS)
        elif op in (operator.mod, operator.mul) and not all(isinstance(n, int | float) for n in (x, y)):
            members.refuse_overrides(flow, (x, y), (*members.TEXTS, *members.CONVERSIONS))
        return op(x, y)
    if is_number(x) and is_number(y):
        return (complexes if complex in (class_of(x), class_of(y)) else numbers).binary(flow, op, x, y)
    if op in (operator.eq, operator.ne):
        same = _equal(flow, x, y)
        return as_object(same if op is operator.eq else negated(same))
    if repeats and (result := _repeated(flow, listed[0], y if listed[0] is x else x)) is not None:
        return result
    if len(listed) == 2 and (is_tuple(x) and is_tuple(y) or class_of(x) is class_of(y)):
        if op is operator.add:
            return tuple(x) + tuple(y) if is_tuple(x) else _joined(flow, x, y)
        if op in numbers.COMPARISONS:
            quick = keys.compared(flow, op, x, y)
            return flow.call(sequences.compared, op, x, y) if quick is None else as_object(quick)
    x, y = (flow.call(set, n) if isinstance(n, frozenset) and op in numbers.COMPARISONS else n for n in (x, y))
    if (method := _method_for(x, members.name_of(op), y)) is not None:
        return flow.call(method, x, y)
    if any(is_number(n) and (other is None or type(other) is str) for n, other in ((x, y), (y, x))):
        if op not in (operator.mul, operator.mod) or x is None or y is None:
            op(*(class_of(n)() if is_number(n) else n for n in (x, y)))  # for Python's own error
    raise Refusal(
        f"a jit function cannot apply `{op.__name__}` to this {class_of(x).__name__} and {class_of(y).__name__}"
    )


def _unlike(flow: Tracer, op: Callable[..., Any], x: Any, other: str | None) -> Any:
    """`==` or `!=` of NumPy's numbers and what equals no number."""
    if not isinstance(x, Array):
        return op(class_of(x)(0), other)
    if not x.ndim:
        return op(np.zeros((), x.dtype), other)
    return arrays.call(flow, np.full, (arrays.shape_of(flow, x), op is operator.ne), {})


def _method_for(x: Any, name: str, y: Any) -> Callable[..., Any] | None:
    """The definition of a container's operator."""
    if isinstance(x, Set) and not isinstance(y, Set | frozenset):
        raise TypeError(f"this operator takes no set and {class_of(y).__name__}")
    return definition_for(getattr(x.cls, name, None)) if isinstance(x, Container) else None


def _joined(flow: Tracer, x: List, y: List) -> Any:
    if type(x) is List and isinstance(flow.read(x), Elements) and isinstance(flow.read(y), Elements):
        return List(Elements(flow.read(x) + flow.read(y)))
    return flow.call(sequences.joined, x, y)


def _repeated(flow: Tracer, x: Any, times: Any) -> Any:
    count = containers.index(flow, times)
    if is_tuple(x):
        fixing.wish_for(flow, count)
        return None if isinstance(count, Value) else tuple(x) * count
    if isinstance(x, Deque):
        return None
    lists.repeat(flow, result := lists.copy(flow, x), count)
    return result


def update(flow: Tracer, op: Callable[..., Any], x: Container, other: Any) -> Any:
    """What `x += other`, or its like, leaves in `x`."""
    if isinstance(x, List) and isinstance(other, Array):
        raise Refusal("this operator cannot change a list by an array in a jit function; use extend")
    if type(x) is List and op is operator.mul:
        lists.repeat(flow, x, containers.index(flow, other))
    elif (method := _method_for(x, members.name_of(op, "i"), other)) is not None:
        flow.call(method, x, other)
    else:
        raise Refusal(f"this operator cannot change a {x.cls.__name__} in a jit function")
    return x


def _equal(flow: Tracer, x: Any, y: Any) -> Truth:
    if (is_tuple(x) and is_tuple(y)) or (isinstance(x, List) and class_of(x) is class_of(y)):
        if (quick := keys.compared(flow, operator.eq, x, y)) is not None:
            return quick
        if isinstance(x, List) and not all(isinstance(flow.read(n), Elements) for n in (x, y)):
            return truth(flow, flow.call(sequences.are_equal, x, y))
        xs, ys = containers.unpacked(flow, x), containers.unpacked(flow, y)
        same: Truth = len(xs) == len(ys)
        for pair in zip(xs, ys, strict=True) if same else ():
            same = same & matches(flow, *pair)
        return same
    if isinstance(x, Dict) and isinstance(y, Dict):
        are_counts = isinstance(x, Counter) and isinstance(y, Counter)
        return truth(flow, flow.call(dicts.are_equal_counts if are_counts else dicts.are_equal, x, y))
    if isinstance(x, Set | frozenset) and isinstance(y, Set | frozenset):
        return truth(flow, flow.call(sets.are_equal, x, y))
    ours = [isinstance(n, Scalar | Cell) or is_tuple(n) for n in (x, y)]
    if any(ours[i] and (n is None or type(n) in (str, bytes)) for i, n in enumerate((y, x))):
        return False
    if all(isinstance(n, Container) or is_tuple(n) or is_number(n) for n in (x, y)):
        return False
    if type(x) in _ONLY_THEMSELVES and type(y) in _ONLY_THEMSELVES:
        return flow.outside.pinned(x) is flow.outside.pinned(y)
    if any((ours[i] or type(m) in PLAIN) and type(n) in _ONLY_THEMSELVES for i, (m, n) in enumerate(((x, y), (y, x)))):
        return False
    raise Refusal(f"a jit function cannot compare this {class_of(x).__name__} and {class_of(y).__name__}")


def matches(flow: Tracer, x: Any, y: Any) -> Truth:
    """How containers compare their items."""

    def equal(x: Any, y: Any) -> Any:
        if x is y:
            return True
        floats = class_of(x) is class_of(y) and issubclass(class_of(x), float | complex | np.inexact)
        if floats and not (is_plain(x) and is_plain(y)) and not any(is_plain(n) and n == n for n in (x, y)):
            first, second = flow.value(x), flow.value(y)
            message = "Python asks here whether two NaNs are one object, which a program cannot tell; use math.isnan"
            flow.require((first == first) | (second == second), message)
        return binary(flow, operator.eq, x, y)

    return x is y or truth(flow, flow.each(equal, x, y))


def identical(flow: Tracer, x: Any, y: Any) -> Any:
    """`x is y`."""
    if class_of(x) is not class_of(y):
        return False
    if class_of(x) in (bool, np.bool_):
        return as_object(truth(flow, x) == truth(flow, y))
    if isinstance(x, List) and x is not y and any(isinstance(flow.read(n), Row) for n in (x, y)):
        first, second = flow.read(x), flow.read(y)
        if isinstance(first, Row) and isinstance(second, Row) and first.pool is second.pool:
            if not any(alias.frozen for alias in first.pool.aliases):
                return as_object(first.number == second.number)
    elif isinstance(x, Cell) and isinstance(y, Cell) and (same := origins.identical(flow, x, y)) is not None:
        return as_object(same)
    elif isinstance(x, Cell) != isinstance(y, Cell) and Record in (type(x), type(y)):
        return False
    elif isinstance(x, Cell):
        outer = [any(alias.frozen for alias in n.aliases) for n in (x, y)]
        if x is y or not (all(outer) or y.root in x.aliases):
            return x is y
    elif not (is_number(x) or is_numpy(x) or isinstance(x, str | bytes | tuple | range | Walk | MethodType)):
        return flow.outside.pinned(x) is flow.outside.pinned(y)
    raise Refusal(
        f"a program cannot tell whether these are one {class_of(x).__name__} or two; use == to compare values"
    )


def load(flow: Tracer, x: Any, key: Any) -> Any:
    if (method := members.special(flow, x, "__getitem__")) is not None:
        return flow.call(method, x, key)
    members.refuse_overrides(flow, key, ["__index__"])
    if not isinstance(x, Made) and not callable(x) and (definition := definition_for(x)) is not None:  # np.mgrid
        return flow.call(definition, key)
    if x is np.s_ or (is_plain(x) and is_plain(key)):
        return arrays.raised(x[key], Array, lambda key: key)
    if is_numpy(x) or isinstance(x, Flat):
        return arrays.load(flow, x, key)
    if isinstance(x, List | Dict | str | range) or is_tuple(x):
        return containers.load(flow, x, key)
    raise (TypeError if is_number(x) or isinstance(x, Set) else Refusal)(
        f"a jit function cannot take an item of a {class_of(x).__name__}"
    )


def store(flow: Tracer, x: Any, key: Any, item: Any) -> None:
    if isinstance(x, Array):
        return flow.each(lambda item: arrays.store(flow, x, key, item), blends.beside(item, x))
    if isinstance(x, Flat):
        return destinations.store_flat(flow, x, key, item)
    if not isinstance(x, List | Dict):
        raise Refusal(f"a jit function cannot assign to an item of a {class_of(x).__name__}")
    containers.store(flow, x, key, item)
