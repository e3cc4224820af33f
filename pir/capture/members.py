"""The attributes and the special methods of objects. Those that the user has written are traced, and never run."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import DynamicClassAttribute, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pir.capture import arrays, assigned, complexes, operators, records, users
from pir.capture.guards import ABSENT, digest, member_of
from pir.capture.instances import Record
from pir.capture.library import scalars
from pir.capture.objects import (
    PLAIN,
    Array,
    Cell,
    Container,
    Dict,
    Effect,
    List,
    Made,
    Method,
    Partial,
    Refusal,
    Scalar,
    class_of,
    is_number,
    is_numpy,
    is_tuple,
    retuple,
)
from pir.capture.tracer import Tracer
from pir.capture.weights import Encoded, Loaded
from pir.dialects.program import Program
from pir.weights.encoded import DECODING_METHODS

_MIRRORS = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
COMPARISONS = tuple(f"__{name}__" for name in _MIRRORS)
TEXTS = ("__str__", "__repr__", "__format__")
CONVERSIONS = tuple(f"__{name}__" for name in "bool int index float complex round floor ceil trunc".split())
ARITHMETIC = tuple(
    f"__{side}{name}__"
    for name in "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
    for side in ("", "r")
) + ("__neg__", "__pos__", "__abs__", "__invert__")


def attribute(t: Tracer, x: Any, name: str) -> Any:
    if isinstance(x, Record):
        return records.attribute(t, x, name)
    if isinstance(x, records.Super):
        return records.inherited(t, x, name)
    if isinstance(x, Array | Scalar) and name in complexes.PARTS:
        return complexes.part(t, x, name)
    if isinstance(x, Encoded) and name in DECODING_METHODS:
        return Method(x, name)
    if isinstance(x, Loaded) and name == "metadata":
        return t.outside.attribute(x.original, name)
    if isinstance(x, Cell | Scalar):
        member = getattr(class_of(x), name)
        if name == "conjugate" and not is_numpy(x):
            return Partial(member, x)
        if isinstance(x, Scalar) and name in scalars.METHODS:
            return Partial(scalars.METHODS[name], x)
        if isinstance(x, Container) and name in ("maxlen", "default_factory"):
            return x.setting
        if isinstance(x, Container) or (is_numpy(x) and callable(member)):
            return Method(x, name)
        if is_numpy(x):
            return arrays.attribute(t, x, name)
    if isinstance(x, Made | Scalar):
        raise Refusal(f"the attribute {name!r} of a {class_of(x).__name__} is not supported in a jit function")
    if isinstance(x, np.generic) and callable(member_of(type(x), name)):
        return Method(x, name)
    if type(x) in (*PLAIN, tuple) or isinstance(x, slice | np.generic | np.dtype | np.finfo | np.iinfo | Program):
        return t.outside.constant(getattr(x, name), f"the {name} of a {type(x).__name__}")
    return _of_tuple(t, x, name) if is_tuple(x) else _of_object(t, x, name)


def _is_computed(member: Any) -> bool:
    """Whether reading a class's member runs the user's code."""
    if users.is_override(member_of(type(member), "__get__")):
        return True
    return isinstance(member, property | DynamicClassAttribute) and users.is_traced(member.fget)


def _computed(t: Tracer, x: Any, cls: type, name: str) -> Any:
    member = t.outside.member(cls, name)
    t.outside.member(cls, "__getattribute__")
    if (get := special(t, member, "__get__")) is not None:
        return t.call(get, member, x, cls)
    return t.call(t.outside.pinned(member.fget), x)


def _of_object(t: Tracer, x: Any, name: str) -> Any:
    """A read that runs none of the user's code is made again by each call's guard, so it needs none on the class."""
    if users.is_override(member_of(type(x), "__getattribute__")):
        return _looked_up(t, x, name, lambda: t.call(special(t, x, "__getattribute__"), x, name))
    if assigned.has(t, x, name):
        return assigned.attribute(t, x, name, lambda: _as_it_was(t, x, name))
    if isinstance(x, ModuleType) and assigned.has(t, vars(x), name):
        return assigned.attribute(t, vars(x), name, lambda: _as_it_was(t, x, name))
    return _as_it_was(t, x, name)


def _as_it_was(t: Tracer, x: Any, name: str) -> Any:
    cls, member = type(x), member_of(type(x), name)
    own = member_of(x, name) if isinstance(x, type) else _own_attributes(x).get(name, ABSENT)
    if _is_computed(member):
        if not hasattr(type(member), "__set__") and not isinstance(x, type):
            own = t.outside.own(x, name)
        if type(member) is property:
            return _computed(t, x, cls, name)
        if hasattr(type(member), "__set__") or own is ABSENT:
            return _looked_up(t, x, name, lambda: _computed(t, x, cls, name))
    if isinstance(x, type) and users.is_override(member_of(type(own), "__get__")):
        return _looked_up(t, x, name, lambda: _computed(t, None, x, name))
    missing = member is ABSENT and own is ABSENT and not isinstance(x, ModuleType)
    if missing and users.is_override(member_of(cls, "__getattr__")):
        t.outside.member(cls, "__getattribute__")
        t.outside.member(cls, name)
        t.outside.member(x, name) if isinstance(x, type) else t.outside.own(x, name)
        return _looked_up(t, x, name, lambda: t.call(special(t, x, "__getattr__"), x, name))
    if missing and assigned.has(t, x, name):
        t.outside.member(cls, name)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if type(member) is functools.cached_property and own is ABSENT:
        assigned.refuse_unseen(t, x, name)
    return t.outside.attribute(x, name)


def _looked_up(t: Tracer, x: Any, name: str, traced: Callable[[], Any]) -> Any:
    """By the user's `__getattr__`, `__getattribute__` or `__get__`, as that of a dict whose keys are attributes.

    Where that cannot be traced, and shows no effect, each call's guard runs it. It must then give the same each time.
    """
    place = t.place
    try:
        return traced()
    except Effect:
        raise
    except Refusal:
        assigned.refuse_unseen(t, x, name)
        first, second = getattr(x, name), getattr(x, name)
        if first is not second and digest(first) != digest(second):
            raise
    t.place = place
    return t.outside.attribute(x, name)


def _own_attributes(x: Any) -> dict[str, Any]:
    return vars(x) if type(x).__dictoffset__ else {}


def _of_tuple(t: Tracer, x: Any, name: str) -> Any:
    """A named tuple may hold what only the run knows, so no guard can read from it."""
    cls = type(x)
    member = t.outside.member(cls, name)
    if _is_computed(member):
        return _computed(t, x, cls, name)
    if users.is_traced(member):
        return Partial(member, x)
    if name == "_replace" and isinstance(member, FunctionType):
        return Method(x, name)
    if name == "__class__" or (hasattr(type(member), "__get__") and not isinstance(member, staticmethod | classmethod)):
        return getattr(x, name)  # a field, or a method of all tuples
    if member is ABSENT and (fallback := special(t, x, "__getattr__")) is not None:
        return t.call(fallback, x, name)
    return t.outside.attribute(cls, name)


def new_tuple(t: Tracer, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of a named tuple's class."""
    generated = next(base for base in reversed(cls.__mro__) if "_make" in vars(base))
    new = t.outside.member(cls, "__new__")
    if new is not vars(generated)["__new__"] or users.is_override(t.outside.member(cls, "__init__")):
        raise Refusal(f"a jit function cannot make a {cls.__name__}, which has a constructor of its own")
    fields = vars(generated)["_fields"]
    defaults = t.outside.attribute(t.outside.pinned(new.__func__), "__defaults__", "a default field") or ()
    missing = dict(zip(fields[len(args) :][::-1], defaults[::-1], strict=False))
    made = retuple(cls, generated(*args, **(missing | kwargs)))
    t.outside.check_class(made)
    return made


# Special methods


def special(t: Tracer, x: Any, name: str) -> Any:
    """The method that the user has given the class of `x`, or None."""
    if isinstance(x, Made | Scalar) and not isinstance(x, Record):
        return None
    member = t.outside.member(class_of(x), name)
    if not users.is_override(member):
        return None
    if not users.is_traced(member):
        raise Refusal(f"{class_of(x).__name__}.{name} must be a plain method for a jit function to call it")
    return member


def name_of(op: Callable[..., Any], prefix: str = "") -> str:
    return f"__{prefix}{op.__name__.rstrip('_')}__"


def operate(t: Tracer, op: Callable[..., Any], x: Any, y: Any, builtin: Callable[[], Any]) -> Any:
    """`op(x, y)` by the user's methods, in Python's order, or else by `builtin`."""
    name = name_of(op)
    mirror = f"__{_MIRRORS[op.__name__]}__" if name in COMPARISONS else name_of(op, "r")
    left, right = class_of(x), class_of(y)
    forward, backward = special(t, x, name), special(t, y, mirror)
    if left is right and name not in COMPARISONS:
        backward = None
    if forward is None and backward is None:
        if op is operator.ne and any(_negates_equality(t, n) for n in (x, y)):
            return t.call(operator.not_, t.binary(operator.eq, x, y))
        return _as_objects(t, op, x, y) if _are_objects(op, x, y) else builtin()
    attempts = [(forward, x, y), (backward, y, x)]
    derived = left is not right and issubclass(right, left)
    if backward and derived and (name in COMPARISONS or backward is not t.outside.member(left, mirror)):
        attempts.reverse()
    elif forward is None and not _declines(t, x, name, y):
        if is_numpy(x) and is_tuple(y) and t.outside.member(right, "__array_priority__") is ABSENT:
            return builtin()
        if is_numpy(x) and not isinstance(x, Array) and name not in COMPARISONS and _is_opaque(t, right):
            return t.binary(op, t.call(attribute(t, x, "item")), y)  # as NumPy's loop over objects does
        raise Refusal(f"a jit function cannot tell whether this calls {right.__name__}.{mirror}; call it by name")

    def tried(rest: list[tuple[Any, Any, Any]]) -> Any:
        if not rest and _are_objects(op, x, y):
            return _as_objects(t, op, x, y)
        if not rest:
            raise Refusal(f"no method of this {left.__name__} and {right.__name__} implements `{op.__name__}`")
        result = t.call(*rest[0])
        return t.each(lambda result: tried(rest[1:]) if result is NotImplemented else result, result)

    return tried([attempt for attempt in attempts if attempt[0] is not None])


def _is_opaque(t: Tracer, cls: type) -> bool:
    """Whether NumPy takes an instance as one element."""
    names = "__getitem__ __buffer__ __array__ __array_interface__ __array_struct__ __array_priority__ __array_ufunc__"
    return records.is_plain_class(cls) and all(t.outside.member(cls, name) is ABSENT for name in names.split())


def _are_objects(op: Callable[..., Any], x: Any, y: Any) -> bool:
    """Whether `==` falls back on `is`, once the user's methods have declined."""
    classes = class_of(x), class_of(y)
    if op not in (operator.eq, operator.ne) or not any(map(records.is_plain_class, classes)):
        return False
    if all(issubclass(cls, SimpleNamespace) for cls in classes):
        return False
    return all(records.is_plain_class(cls) or cls in (*PLAIN, tuple, list, dict) for cls in classes)


def _as_objects(t: Tracer, op: Callable[..., Any], x: Any, y: Any) -> bool:
    return operators.identical(t, x, y) == (op is operator.eq)


def _negates_equality(t: Tracer, x: Any) -> bool:
    return special(t, x, "__eq__") is not None and member_of(class_of(x), "__ne__") is object.__ne__


def _declines(t: Tracer, x: Any, name: str, y: Any) -> bool:
    """Whether the built-in method `name` of `x` leaves the operation to `y`."""
    if is_numpy(x):
        return t.outside.member(class_of(y), "__array_ufunc__") is None
    if is_number(x):
        return not isinstance(y, int | float)
    return member_of(class_of(x), name) is member_of(object, name)


def refuse_overrides(t: Tracer, x: Any, names: Iterable[str], of_enums: Iterable[str] = ()) -> None:
    """Before Python itself works on `x`, and may call these methods of it or of anything in it."""
    for item in _inside(t, x):
        t.outside.refuse_overrides(item, (*names, *of_enums) if isinstance(item, enum.Enum) else names)


def _inside(t: Tracer, x: Any) -> Iterator[Any]:
    if users.is_extensible(x):
        yield x
    content = t.peek(x) if isinstance(x, List | Dict) else x
    if isinstance(content, slice):
        content = content.start, content.stop, content.step
    if isinstance(content, dict):
        content = tuple(content.items())
    if isinstance(content, tuple | frozenset):
        for item in content:
            yield from _inside(t, item)
