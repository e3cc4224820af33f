"""Objects that the traced code makes: their making, and Python's rules for reading and writing attributes."""

from __future__ import annotations

import abc
import functools
import inspect
import typing
from types import DynamicClassAttribute, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from pir.capture import assigned, members, users
from pir.capture.guards import ABSENT, Read, member_of
from pir.capture.instances import Attributes, Record
from pir.capture.objects import (
    UNBOUND,
    Cell,
    Dict,
    Effect,
    Either,
    Made,
    Partial,
    Refusal,
    class_of,
)
from pir.capture.tracer import Tracer

_PLAIN_BASES = (object, SimpleNamespace, abc.ABC, typing.Generic, typing.Protocol)
"""The classes of libraries that add no state to an object."""


class Super(Made):
    """`super(cls, owner)`."""

    def __init__(self, cls: type, owner: Any) -> None:
        super().__init__()
        self.after, self.owner = cls, owner


def is_plain_class(cls: Any) -> bool:
    """Whether an instance is nothing but its attributes."""
    if not (cls is SimpleNamespace or users.is_own_class(cls)):
        return False
    return all(users.is_own_class(base) or base in _PLAIN_BASES for base in cls.__mro__)


def made(t: Tracer, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Record:
    """`cls(*args, **kwargs)`."""
    for owner, name in ((type(cls), "__call__"), (cls, "__new__"), (cls, "__del__")):
        if not any(t.outside.member(owner, name) is member_of(plain, name) for plain in (type, *_PLAIN_BASES)):
            raise Refusal(f"a jit function cannot make a {cls.__name__}, since {owner.__name__} has its own {name}")
    if inspect.isabstract(cls):
        raise TypeError(f"the abstract class {cls.__name__} cannot be instantiated")
    x = Record(cls, Attributes({}))
    t.call(t.outside.member(cls, "__init__"), x, *args, **kwargs)
    return x


# Reading


def attribute(t: Tracer, x: Record, name: str) -> Any:
    if (hook := members.special(t, x, "__getattribute__")) is not None:
        return t.call(hook, x, name)
    return found(t, x, name)


def found(t: Tracer, x: Record, name: str) -> Any:
    """`object.__getattribute__`, and then `__getattr__`."""
    if name == "__class__":
        return x.cls
    if name == "__dict__":
        return entries_of(t, x)
    member = _member(t, x.cls, name)
    if _is_data_descriptor(member) and type(member) is not MemberDescriptorType:
        return _bound(t, x.cls, name, x)

    def given(own: Any) -> Any:
        if own is not UNBOUND:
            return own
        if member is not ABSENT and type(member) is not MemberDescriptorType:
            return _bound(t, x.cls, name, x)
        if (fallback := members.special(t, x, "__getattr__")) is not None:
            return t.call(fallback, x, name)
        raise AttributeError(f"{x.cls.__name__!r} object has no attribute {name!r}")

    own = t.read(x).entries.get(name, UNBOUND)
    return if_bound(t, own, given)


def if_bound(t: Tracer, x: Any, run: typing.Callable[[Any], Any]) -> Any:
    """`run(x)`, in a branch of its own for the paths on which `x` is UNBOUND."""
    for flag, option in x.options if isinstance(x, Either) else ():
        if option is UNBOUND:
            return t.branch(flag, lambda: run(UNBOUND), lambda: run(x.where(lambda n: n is not UNBOUND)))
    return run(x)


def has_attribute(t: Tracer, x: Record, name: str) -> Any:
    member = _member(t, x.cls, name)
    hooks = [members.special(t, x, hook) for hook in ("__getattr__", "__getattribute__")]
    if any(hooks) or users.is_override(member_of(type(member), "__get__")):
        raise Refusal(f"a jit function cannot tell whether reading {name!r} of a {x.cls.__name__} fails")
    if isinstance(member, property):
        found(t, x, name)  # where it fails, so does the run
    if member is not ABSENT and type(member) is not MemberDescriptorType:
        return True
    return if_bound(t, t.read(x).entries.get(name, UNBOUND), lambda own: own is not UNBOUND)


def entries_of(t: Tracer, x: Record) -> Dict:
    """`vars(x)`. It is a copy. A write to it is made in the object too, and one to the object loses it."""
    entries = t.read(x).entries
    if not x.cls.__dictoffset__ or any(type(member_of(x.cls, name)) is MemberDescriptorType for name in entries):
        raise Refusal(f"a jit function cannot take the __dict__ of a {x.cls.__name__}, which has __slots__")
    if any(isinstance(item, Either) and any(n is UNBOUND for _, n in item.options) for item in entries.values()):
        raise Refusal(f"which attributes this {x.cls.__name__} has depends on the data")
    result = Dict(dict(entries))
    result.pair(x.aliases)
    t.dicts_of[result] = x
    return result


def follow_dict(t: Tracer, x: Cell, content: Any) -> None:
    """After a write to the object's `__dict__`."""
    if isinstance(content, dict) and all(type(name) is str for name in content):
        t.set(x, Attributes(dict(content)))


def _member(t: Tracer, cls: type, name: str) -> Any:
    """A class's plain data is left to `_bound`, whose guard lets a number or an array change."""
    member = member_of(cls, name)
    return t.outside.member(cls, name) if member is ABSENT or _is_descriptor(member) else member


def _is_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__get__") or hasattr(type(member), "__set__")


def _is_data_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _bound(t: Tracer, home: type, name: str, x: Any, cls: type | None = None) -> Any:
    """The member `name` of `home`, as its instance `x` gives it. With `cls`, as that class does."""
    member = member_of(home, name)
    if not _is_descriptor(member):
        return t.outside.attribute(home, name)
    t.outside.member(home, name)
    if (get := members.special(t, member, "__get__")) is not None:
        return t.call(get, member, None if cls else x, cls or class_of(x))
    if type(member) in (staticmethod, classmethod):
        function = t.outside.pinned(member.__func__)
        return function if type(member) is staticmethod else Partial(function, cls or class_of(x))
    if cls is not None:
        return member
    if type(member) in (property, DynamicClassAttribute) and member.fget is not None:
        return t.call(t.outside.pinned(member.fget), x)
    if type(member) is functools.cached_property and isinstance(x, Record):
        store(t, x, name, result := t.call(t.outside.pinned(member.func), x))
        return result
    if isinstance(member, FunctionType | users.Compiling) or (callable(member) and hasattr(member, "__objclass__")):
        return Partial(member, x)
    raise Refusal(f"a jit function cannot read {name!r} of a {class_of(x).__name__}: it is a {type(member).__name__}")


def inherited(t: Tracer, proxy: Super, name: str) -> Any:
    """`super().name`."""
    of_class = isinstance(proxy.owner, type) and issubclass(proxy.owner, proxy.after)
    order = t.outside.exactly(Read.ATTRIBUTE, proxy.owner if of_class else class_of(proxy.owner), "__mro__")
    if proxy.after not in order:
        raise TypeError("super(type, obj): obj must be an instance or subtype of type")
    for base in order[order.index(proxy.after) + 1 :]:
        _member(t, base, name)
        if name in vars(base):
            return _bound(t, base, name, proxy.owner, proxy.owner if of_class else None)
    raise AttributeError(f"'super' object has no attribute {name!r}")


# Writing


def assign(t: Tracer, x: Any, name: str, item: Any) -> None:
    """`x.name = item`, or `del x.name` if that is UNBOUND."""
    if not is_plain_class(class_of(x)):
        raise Effect(f"a jit function cannot assign to an attribute of a {class_of(x).__name__}; return the new value")
    hook = members.special(t, x, "__delattr__" if item is UNBOUND else "__setattr__")
    if hook is None:
        return assign_plainly(t, x, name, item)
    t.call(hook, x, name, *([] if item is UNBOUND else [item]))


def assign_plainly(t: Tracer, x: Any, name: str, item: Any) -> None:
    """`object.__setattr__`, or `object.__delattr__`."""
    cls, given = class_of(x), [] if item is UNBOUND else [item]
    if not is_plain_class(cls) or name in ("__class__", "__dict__"):
        raise Effect(f"a jit function cannot assign to {name!r} of a {cls.__name__}")
    member = _member(t, cls, name)
    if member is not ABSENT and not _is_descriptor(member):
        t.outside.attribute(cls, name)
    if type(member) is property:
        if (method := member.fset if given else member.fdel) is None:
            raise AttributeError(f"property {name!r} of {cls.__name__!r} object cannot be changed")
        t.call(t.outside.pinned(method), x, *given)
    elif _is_data_descriptor(member) and type(member) is not MemberDescriptorType:
        if (method := members.special(t, member, "__set__" if given else "__delete__")) is None:
            raise Refusal(f"a jit function cannot change {name!r} of a {cls.__name__}: it is a {type(member).__name__}")
        t.call(method, member, x, *given)
    elif type(member) is not MemberDescriptorType and not cls.__dictoffset__:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    else:
        store(t, x, name, item)


def store(t: Tracer, x: Any, name: str, item: Any) -> None:
    if not isinstance(x, Record):
        return assigned.store(t, x, name, item)
    entries = t.read(x).entries
    if item is UNBOUND:

        def check(own: Any) -> None:
            if own is UNBOUND:
                raise AttributeError(f"{x.cls.__name__!r} object has no attribute {name!r}")

        if_bound(t, entries.get(name, UNBOUND), check)
        t.write(x, Attributes({key: own for key, own in entries.items() if key != name}))
    elif entries.get(name, UNBOUND) is not item:  # `x.a += 1` leaves an array where it is
        t.write(x, Attributes(entries | {name: item}))
