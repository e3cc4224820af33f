"""Calls that make objects, or that work on any object by its attributes: `super`, `setattr`, `copy` and their like."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import assigned, generated, members, records
from pir.capture.frames import Frame, Function
from pir.capture.instances import Attributes, Record
from pir.capture.objects import (
    UNBOUND,
    Array,
    Cell,
    Container,
    Dict,
    Either,
    Elements,
    Items,
    List,
    Lost,
    Refusal,
    Scalar,
    class_of,
    is_plain,
    is_tuple,
    retuple,
)
from pir.capture.operators import as_truth
from pir.capture.tracer import Tracer

if TYPE_CHECKING:
    from pir.capture.expressions import Expressions

_FUNCTIONS = (FunctionType, BuiltinFunctionType, np.ufunc)
_COPYING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__del__")


def rule_for(t: Tracer, function: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    """It takes the tracer, and then the call's arguments."""
    if records.is_plain_class(function):
        return lambda t, /, *args, **kwargs: records.made(t, function, args, kwargs)
    if (method := assigned.appended(t, function)) is not None:
        return lambda t, /, *args, **kwargs: t.call(method, *args, **kwargs)
    if generated.is_generated(function):
        return lambda t, /, *args, **kwargs: generated.call(t, function, *args, **kwargs)
    if id(function) in _ON_OBJECTS and args and (isinstance(args[0], Record) or assigned.has(t, *args[:2])):
        return _ON_OBJECTS[id(function)]
    return _RULES.get(id(function))


def _super(t: Expressions, /, *args: Any) -> records.Super:
    if args:
        return records.Super(*args)
    frame: Frame | None = t.frame
    while frame is not None and frame.first is None:
        frame = frame.parent
    if frame is None or frame.first is None or "__class__" not in frame.home.function.__code__.co_freevars:
        raise Refusal("`super()` stands outside a method")
    return records.Super(t.outside.name(frame.home.function, "__class__"), frame.first.content)


def _name(name: Any) -> str:
    if not isinstance(name, str):
        raise Refusal("the name of an attribute must be a string that does not depend on the data")
    return name


def _setattr(assign: Callable[..., None], t: Tracer, x: Any, name: Any, item: Any = UNBOUND, /) -> None:
    t.each(lambda x, name: assign(t, x, _name(name), item), x, name)


def _hasattr(t: Tracer, x: Any, name: Any, /) -> Any:
    if isinstance(x, Record):
        return t.each(lambda name: records.has_attribute(t, x, _name(name)), name)
    return assigned.has_attribute(t, x, name)


def _getattr(t: Tracer, x: Any, name: Any, /, *default: Any) -> Any:
    def of(name: Any) -> Any:
        is_there = as_truth(_hasattr(t, x, name)) if default else True
        return t.branch(is_there, lambda: members.attribute(t, x, _name(name)), lambda: default[0])

    return t.each(of, name)


def _initialise_object(t: Tracer, x: Any, /, *args: Any, **kwargs: Any) -> None:
    if args or kwargs:
        raise TypeError(f"{class_of(x).__name__}() takes no arguments")


def _initialise_namespace(t: Tracer, x: Any, /, **attributes: Any) -> None:
    for name, item in attributes.items():
        records.store(t, x, name, item)


def _attributes(t: Tracer, x: Any) -> dict[str, Any]:
    """Of an object that is to be copied."""
    cls = class_of(x)
    for name in _COPYING:
        if members.special(t, x, name) is not None:
            raise Refusal(f"a jit function cannot copy a {cls.__name__}, which has its own {name}")
    if isinstance(x, Record):
        return dict(t.read(x).entries)
    if any("__slots__" in vars(base) and vars(base)["__slots__"] for base in cls.__mro__):
        raise Refusal(f"a jit function cannot copy a {cls.__name__} from outside, which has __slots__")
    return dict(t.read(members.attribute(t, x, "__dict__")))


def _is_shared(x: Any) -> bool:
    """Whether a copy of it is itself."""
    return isinstance(x, Scalar | Function | Lost) or x is UNBOUND or is_plain(x) or type(x) in _FUNCTIONS


def _copy(t: Tracer, x: Any, /) -> Any:
    def of(x: Any) -> Any:
        if (method := members.special(t, x, "__copy__")) is not None:
            return t.call(method, x)
        if isinstance(x, Array | Container):
            return t.call(members.attribute(t, x, "copy"))
        if _is_shared(x) or is_tuple(x):
            return x
        if not records.is_plain_class(class_of(x)):
            raise Refusal(f"a jit function cannot copy a {class_of(x).__name__}")
        return Record(class_of(x), Attributes(_attributes(t, x)))

    return t.each(of, x)


def _deep_copy(t: Tracer, x: Any, /) -> Any:
    """What is in `x` twice is in the copy twice."""
    copies: dict[int, tuple[Any, Any]] = {}

    def copied(x: Any) -> Any:
        if isinstance(x, Either):
            return Either(tuple((flag, copied(option)) for flag, option in x.options))
        if id(x) not in copies:
            result = of(x)
            if isinstance(x, Cell):  # two that may be one object have copies that may be
                result.pair(twin for other, twin in copies.values() if isinstance(other, Cell) and other in x.partners)
            copies[id(x)] = x, result
        return copies[id(x)][1]

    def of(x: Any) -> Any:
        if _is_shared(x):
            return x
        if members.special(t, x, "__deepcopy__") is not None:
            raise Refusal(f"a jit function cannot call {class_of(x).__name__}.__deepcopy__")
        if is_tuple(x):
            return retuple(type(x), map(copied, x))
        content = t.read(x) if type(x) in (List, Dict) else None
        if isinstance(x, Array) or (isinstance(content, Items) and content.layout[0] in ("number", "scalar", "mixed")):
            return _copy(t, x)
        if isinstance(content, Elements):
            return List(Elements(map(copied, content)))
        if isinstance(content, dict):
            return Dict({key: copied(item) for key, item in content.items()})
        if not records.is_plain_class(class_of(x)):
            raise Refusal(f"a jit function cannot take a deep copy of this {class_of(x).__name__}")
        return Record(class_of(x), Attributes({name: copied(item) for name, item in _attributes(t, x).items()}))

    return copied(x)


def _as_dict(t: Tracer, x: Any, /) -> Any:
    return generated.converted(t, x, Dict, functools.partial(_deep_copy, t))


def _as_tuple(t: Tracer, x: Any, /) -> Any:
    return generated.converted(t, x, lambda fields: tuple(fields.values()), functools.partial(_deep_copy, t))


def _by_address(rules: dict[Any, Callable[..., Any]]) -> dict[int, Callable[..., Any]]:
    """What is called need not have a hash."""
    return {id(function): rule for function, rule in rules.items()}


_RULES = _by_address(
    {
        super: _super,
        setattr: functools.partial(_setattr, records.assign),
        delattr: functools.partial(_setattr, records.assign),
        object.__init__: _initialise_object,
        object.__setattr__: functools.partial(_setattr, records.assign_plainly),
        object.__delattr__: functools.partial(_setattr, records.assign_plainly),
        SimpleNamespace.__init__: _initialise_namespace,
        copy.copy: _copy,
        copy.deepcopy: _deep_copy,
        dataclasses.replace: generated.replaced,
        dataclasses.fields: generated.fields_of,
        dataclasses.is_dataclass: generated.is_dataclass,
        dataclasses.asdict: _as_dict,
        dataclasses.astuple: _as_tuple,
    }
)
_ON_OBJECTS = _by_address(
    {
        getattr: _getattr,
        hasattr: _hasattr,
        vars: records.entries_of,
        object.__getattribute__: records.found,
    }
)
"""For objects that the function has made, and for attributes that it has assigned."""
