"""The types of what a generator is sent: read from an annotation or from a value, and matched against values."""

from __future__ import annotations

import ast
import collections.abc
import functools
import itertools
import math
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pir.base.dtypes import usual
from pir.base.items import MOST_DEPTH
from pir.base.ports import Port
from pir.capture.leaves import dtype_of, is_array, is_scalar
from pir.capture.objects import NUMBERS, is_tuple
from pir.dialects.types import is_supported
from pir.errors import InputError, Place
from pir.executor.runtime.device import Device
from pir.executor.runtime.replies import reply_array

MOST_PARTS = 256
"""Of one tuple or dict, or of a list that has more than numbers of one class."""
MOST_CHOICES = 32
"""For one tuple in an annotation, among the types of its parts."""
_MOST_SPELLED = 6


@dataclass(frozen=True)
class Number:
    cls: type
    """One of Python's, or that of a NumPy scalar."""


@dataclass(frozen=True)
class Tensor:
    dtype: np.dtype[Any]
    rank: int
    is_any_rank: bool = False
    """Whether the annotation leaves the rank open, so that `rank` is a guess."""


@dataclass(frozen=True)
class Numbers:
    """A list of any length."""

    cls: type


@dataclass(frozen=True)
class Constant:
    value: str | None


@dataclass(frozen=True)
class Group:
    """A tuple, a named tuple, a list or a dict."""

    cls: type
    parts: tuple[ReplyType, ...]
    keys: tuple[str | int, ...] = ()


ReplyType = Number | Tensor | Numbers | Constant | Group


@dataclass(frozen=True)
class Site:
    """A `yield` whose value the function reads. That is None, or has one of the `options`."""

    place: Place
    options: tuple[ReplyType, ...]
    declared: tuple[ReplyType, ...] | None = None
    """The options of its annotation, if it has one."""

    @property
    def is_tagged(self) -> bool:
        """Whether the program's reply is the number of an option, and then the tensors of all options."""
        return len(self.options) != 1 or not ports_of(self.options[0])

    @property
    def is_open(self) -> bool:
        """Whether it may be sent something that none of its options takes."""
        if self.declared is None:
            return True
        return any(isinstance(leaf, Tensor) and leaf.is_any_rank for x in self.declared for leaf in leaves_of(x))

    def admits(self, found: ReplyType) -> bool:
        return self.declared is None or any(_declares(option, found) for option in self.declared)


def _declares(declared: ReplyType, found: ReplyType) -> bool:
    if isinstance(declared, Group) and isinstance(found, Group) and len(declared.parts) == len(found.parts):
        return replace(declared, parts=()) == replace(found, parts=()) and all(
            map(_declares, declared.parts, found.parts)
        )
    if isinstance(declared, Tensor) and isinstance(found, Tensor) and declared.is_any_rank:
        return declared.dtype == found.dtype
    return declared == found


def leaves_of(x: ReplyType) -> Iterator[Number | Tensor | Numbers]:
    if isinstance(x, Group):
        for part in x.parts:
            yield from leaves_of(part)
    elif not isinstance(x, Constant):
        yield x


def _port(leaf: Number | Tensor | Numbers) -> Port:
    if isinstance(leaf, Tensor):
        return Port("reply", (None,) * leaf.rank, leaf.dtype)
    return Port("reply", (None,) if isinstance(leaf, Numbers) else (), usual(np.dtype(leaf.cls)))


def ports_of(x: ReplyType) -> list[Port]:
    return [_port(leaf) for leaf in leaves_of(x)]


def example_of(x: ReplyType) -> Any:
    """Zeros and empty arrays, in plain containers."""
    if isinstance(x, Constant):
        return x.value
    if not isinstance(x, Group):
        return np.zeros([0] * len(_port(x).shape or ()), _port(x).dtype)
    parts = [example_of(part) for part in x.parts]
    if x.cls is dict:
        return dict(zip(x.keys, parts, strict=True))
    return parts if x.cls is list else tuple(parts)


def spelled(x: ReplyType) -> str:
    """As an annotation, where one can say it."""
    if isinstance(x, Constant):
        return "None" if x.value is None else f"Literal[{x.value!r}]"
    if isinstance(x, Number):
        return x.cls.__name__ if x.cls in NUMBERS else f"np.{x.cls.__name__}"
    if isinstance(x, Numbers):
        return f"list[{spelled(Number(x.cls))}]"
    if isinstance(x, Tensor):
        if x.rank == 1:
            return f"NDArray[np.{x.dtype}]"
        return f"np.ndarray[tuple[{', '.join(['int'] * x.rank) or '()'}], np.dtype[np.{x.dtype}]]"
    parts = [spelled(part) for part in x.parts]
    if x.cls is dict:
        parts = [f"{key!r}: {part}" for key, part in zip(x.keys, parts, strict=True)]
    return f"{x.cls.__name__}[{', '.join(parts)}]"


def spelled_union(options: Iterable[ReplyType]) -> str:
    """Cut short, since each string that a stream has been sent is an option."""
    names = list(dict.fromkeys(map(spelled, options)))
    return " | ".join(names if len(names) <= _MOST_SPELLED else [*names[: _MOST_SPELLED - 2], "...", names[-1]])


def advice_to_declare(options: Iterable[ReplyType]) -> str:
    """An annotation has no way to say a dict, a named tuple without annotations, or a list of several types."""
    options = list(options)
    if not all(map(_is_plain, options)):
        return "send a tuple or a NamedTuple, and declare its type, as in `reply: tuple[int, float] | None = yield ...`"
    return f"declare it, as in `reply: {spelled_union(options)} | None = yield ...`"


def _is_plain(x: ReplyType) -> bool:
    return not isinstance(x, Group) or (x.cls is tuple and all(map(_is_plain, x.parts)))


# Values


def type_of(value: Any, depth: int = 0) -> ReplyType:
    cls = type(value)
    if value is None or cls is str:
        return Constant(value)
    if is_scalar(value) and is_supported(usual(np.dtype(cls))):
        return Number(cls)
    if is_array(value):
        dtype = dtype_of(value).newbyteorder("=")
        if not is_supported(dtype):
            raise InputError(f"the reply has an array of {dtype}, which is no dtype of pir's")
        return Tensor(usual(dtype), value.ndim)
    if cls is list and len(set(map(type, value))) <= 1 and all(map(is_scalar, value[:1])):
        first = type_of(value[0] if value else 0)
        assert isinstance(first, Number)
        return Numbers(first.cls)
    if not (cls is list or is_tuple(value) or (cls is dict and all(type(key) in (str, int) for key in value))):
        raise InputError(
            f"the reply has a {cls.__name__}; a jit generator takes numbers, arrays and strings, "
            "in tuples, named tuples, lists and dicts with plain keys"
        )
    if depth >= MOST_DEPTH or len(value) > MOST_PARTS:
        raise InputError(f"a reply may nest {MOST_DEPTH} deep, with {MOST_PARTS} parts in a container; send an array")
    items = value.values() if cls is dict else value
    return Group(cls, tuple(type_of(item, depth + 1) for item in items), tuple(value) if cls is dict else ())


def arrays_of(x: ReplyType, value: Any, device: Device, converts: bool) -> list[np.ndarray] | None:
    """One for each leaf, or None if `value` has another type. This `converts` numbers that keep their values."""
    if isinstance(x, Constant):
        return [] if type(value) is type(x.value) and value == x.value else None
    if isinstance(x, Group):
        return _arrays_of_group(x, value, device, converts)
    if converts:
        if isinstance(x, Number) and isinstance(value, np.generic):
            value = value.item()
    elif not _is_exactly(x, value):
        return None
    try:
        return [reply_array(value, _port(x), device)]
    except InputError:
        if converts:
            return None
        raise


def _is_exactly(x: Number | Tensor | Numbers, value: Any) -> bool:
    if isinstance(x, Number):
        return type(value) is x.cls
    if isinstance(x, Numbers):
        return type(value) is list and all(type(item) is x.cls for item in value)
    return is_array(value) and value.ndim == x.rank and dtype_of(value).newbyteorder("=") == x.dtype


def _arrays_of_group(x: Group, value: Any, device: Device, converts: bool) -> list[np.ndarray] | None:
    is_alike = type(value) is x.cls or (converts and x.cls is not dict and isinstance(value, tuple | list))
    if not is_alike or len(value) != len(x.parts) or (x.cls is dict and tuple(value) != x.keys):
        return None
    arrays = []
    for part, item in zip(x.parts, value.values() if x.cls is dict else value, strict=True):
        found = arrays_of(part, item, device, converts)
        if found is None:
            return None
        arrays += found
    return arrays


# Annotations


class _Vague(Exception):
    """The annotation does not say all that a program needs."""


def declared_by(node: ast.expr, look_up: Callable[[str], Any], is_result: bool) -> tuple[ReplyType, ...] | None:
    """The options of a variable's annotation, or of what the `Generator[...]` of a function's result is sent."""
    try:
        hint = _evaluated(node, look_up)
        if is_result:
            if typing.get_origin(hint) is not collections.abc.Generator:
                return None
            hint = typing.get_args(hint)[1]
        return tuple(option for option in _options(hint) if option != Constant(None))
    except (_Vague, AttributeError, LookupError, NameError, RecursionError, SyntaxError, TypeError):
        return None  # Python evaluates no annotation of a variable, so any may stand there


def _evaluated(node: ast.expr, look_up: Callable[[str], Any]) -> Any:
    evaluate = functools.partial(_evaluated, look_up=look_up)
    if isinstance(node, ast.Constant):
        return evaluate(ast.parse(node.value, mode="eval").body) if isinstance(node.value, str) else node.value
    if isinstance(node, ast.Name):
        return look_up(node.id)
    if isinstance(node, ast.Attribute):
        return getattr(evaluate(node.value), node.attr)
    if isinstance(node, ast.Tuple):
        return tuple(map(evaluate, node.elts))
    if isinstance(node, ast.Subscript):
        generic = evaluate(node.value)
        return generic[ast.literal_eval(node.slice) if generic is typing.Literal else evaluate(node.slice)]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return typing.Union[evaluate(node.left), evaluate(node.right)]  # noqa: UP007
    raise _Vague


def _expanded(hint: Any) -> Any:
    """What an alias made by a `type` statement stands for."""
    alias = typing.get_origin(hint) or hint
    if type(alias).__name__ != "TypeAliasType":
        return hint
    return _expanded(alias.__value__ if alias is hint else alias.__value__[typing.get_args(hint)])


def _options(hint: Any) -> list[ReplyType]:
    hint = _expanded(hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _options(argument)]
    if origin is typing.Literal and all(type(argument) is str for argument in arguments):
        return [Constant(argument) for argument in arguments]
    if origin is tuple:
        return _groups(tuple, arguments)
    if isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields"):
        fields = typing.get_type_hints(hint)
        return _groups(hint, [fields[name] for name in hint._fields])
    return [_type_named(hint)]


def _groups(cls: type, hints: Iterable[Any]) -> list[ReplyType]:
    """One for each choice among the options of the parts."""
    parts = [_options(hint) for hint in hints]
    if math.prod(map(len, parts)) > MOST_CHOICES:
        raise _Vague
    return [Group(cls, chosen) for chosen in itertools.product(*parts)]


def _type_named(hint: Any) -> ReplyType:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is None or hint is types.NoneType:
        return Constant(None)
    if origin is list:
        return Numbers(_class_of_numbers(*arguments))
    if origin is np.ndarray:
        shape, dtype = arguments
        sizes = typing.get_args(_expanded(shape))
        is_open = typing.get_origin(_expanded(shape)) is not tuple or ... in sizes
        return Tensor(
            usual(np.dtype(_class_of_numbers(*typing.get_args(dtype)))), 1 if is_open else len(sizes), is_open
        )
    return Number(_class_of_numbers(hint))


def _class_of_numbers(hint: Any) -> type:
    if hint in NUMBERS or (hint in np.sctypeDict.values() and is_supported(usual(np.dtype(hint)))):
        return typing.cast(type, hint)
    raise _Vague
