"""The methods that `dataclass` writes, which have no source, and the functions of its module."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from pir.capture import members, records
from pir.capture.flow import Raised
from pir.capture.guards import ABSENT
from pir.capture.objects import Dict, Elements, List, Refusal, class_of, is_tuple, retuple
from pir.capture.tracer import Tracer

_COMPARISONS = {f"__{name}__": getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}


def is_generated(function: Any) -> bool:
    return type(function) is FunctionType and function.__code__.co_qualname.startswith("__create_fn__.")


def call(t: Tracer, method: FunctionType, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    owner = next((base for base in class_of(x).__mro__ if vars(base).get(name) is method), None)
    if owner is not None and name == "__init__":
        return _initialise(t, owner, method, x, args, kwargs)
    if owner is not None and name in _COMPARISONS:
        return t.each(lambda other: _compared(t, owner, _COMPARISONS[name], x, other), *args)
    if owner is not None and name in ("__setattr__", "__delattr__"):
        if class_of(x) is owner or args[0] in _fields(t, owner):
            raise Raised(f"FrozenInstanceError: the field {args[0]!r} cannot be changed")
        return t.call(records.inherited(t, records.Super(owner, x), name), *args)
    raise Refusal(f"a jit function cannot call {name} of a dataclass")


def _fields(t: Tracer, cls: type) -> dict[str, dataclasses.Field[Any]]:
    if t.outside.member(cls, "__dataclass_fields__") is ABSENT:
        raise TypeError(f"a {cls.__name__} is not an instance of a dataclass")
    return {field.name: field for field in dataclasses.fields(cls)}


def _initialise(
    t: Tracer, owner: Any, method: FunctionType, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    signature = inspect.signature(method)
    given, fields = signature.bind(x, *args, **kwargs).arguments, _fields(t, owner)
    assign = records.assign_plainly if owner.__dataclass_params__.frozen else records.assign
    for_post_init = []
    for name, field in owner.__dataclass_fields__.items():
        if name in given:
            item = given[name]
        elif field.default_factory is not dataclasses.MISSING:
            item = t.call(t.outside.pinned(field.default_factory))
        elif name in signature.parameters:
            item = _default(t, method, name)
        elif name in fields and field.default is not dataclasses.MISSING and "__slots__" in vars(owner):
            item = t.outside.attribute(field, "default", name)
        else:
            continue
        if name in fields:
            assign(t, x, name, item)
        else:
            for_post_init.append(item)
    if "__post_init__" in method.__code__.co_names:
        t.call(members.attribute(t, x, "__post_init__"), *for_post_init)


def _default(t: Tracer, method: FunctionType, name: str) -> Any:
    positional = method.__code__.co_varnames[: method.__code__.co_argcount]
    if name in positional:
        return t.outside.attribute(method, "__defaults__", "a default field")[positional.index(name) - len(positional)]
    return t.read(t.outside.attribute(method, "__kwdefaults__", "a default field"))[name]


def _compared(t: Tracer, owner: type, op: Callable[..., Any], x: Any, y: Any) -> Any:
    if class_of(x) is not class_of(y):
        return NotImplemented
    names = [name for name, field in _fields(t, owner).items() if field.compare]
    return t.binary(op, *(tuple(members.attribute(t, n, name) for name in names) for n in (x, y)))


def replaced(t: Tracer, x: Any, /, **changes: Any) -> Any:
    def of(x: Any) -> Any:
        cls: Any = class_of(x)
        fields, given = _fields(t, cls), dict(changes)
        parameters = inspect.signature(cls.__init__).parameters
        for name, field in cls.__dataclass_fields__.items():
            if name in fields and not field.init and name in changes:
                raise ValueError(f"the field {name} has init=False, so replace() cannot take it")
            if name in changes or not (field.init if name in fields else name in parameters):
                continue
            if name not in fields and field.default is dataclasses.MISSING:
                raise ValueError(f"replace() must be given the InitVar {name!r}")
            given[name] = members.attribute(t, x, name)
        return t.call(cls, **given)

    return t.each(of, x)


def fields_of(t: Tracer, x: Any, /) -> Any:
    return t.each(lambda x: tuple(_fields(t, x if isinstance(x, type) else class_of(x)).values()), x)


def is_dataclass(t: Tracer, x: Any, /) -> Any:
    def of(x: Any) -> bool:
        return t.outside.member(x if isinstance(x, type) else class_of(x), "__dataclass_fields__") is not ABSENT

    return t.each(of, x)


def converted(
    t: Tracer, x: Any, make: Callable[[dict[str, Any]], Any], copied: Callable[[Any], Any], is_whole: bool = True
) -> Any:
    """`asdict` or `astuple`. `make` gets the fields of each dataclass in `x`, and `copied` all else."""

    def part(x: Any) -> Any:
        return converted(t, x, make, copied, False)

    def of(x: Any) -> Any:
        if is_whole or (is_dataclass(t, x) and not isinstance(x, type)):
            return make({name: part(members.attribute(t, x, name)) for name in _fields(t, class_of(x))})
        content = t.read(x) if type(x) in (List, Dict) else x
        if isinstance(content, Elements):
            return List(Elements(map(part, content)))
        if isinstance(content, dict):
            return Dict({key: part(item) for key, item in content.items()})
        return retuple(type(x), map(part, x)) if is_tuple(x) else copied(x)

    return t.each(of, x)
