"""Guesses the type of a reply that has no annotation, from what the function does with it.

One tracing runs with an `Unknown` in the reply's place, only to gather evidence, and is then thrown away. A guess decides
no result: a stream checks each reply against the type that it was compiled for.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of, usual
from pir.capture import users
from pir.capture.expressions import OPERATORS
from pir.capture.forms import FLAG
from pir.capture.frames import Function
from pir.capture.objects import (
    NUMBERS,
    Array,
    Either,
    Elements,
    List,
    Scalar,
    class_of,
    is_number,
    is_numpy,
    is_tuple,
    tick,
)
from pir.capture.reply_types import Group, Number, ReplyType, Tensor
from pir.capture.statements import Statements
from pir.dialects.types import BOOL, F64, I64
from pir.errors import Place

_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.dot, np.matmul, np.add, np.subtract, np.where)
_CONVERSIONS = (np.array, np.asarray, np.atleast_1d, np.copy)
_OF_SEQUENCES = ("len", "sum", "list", "tuple", "sorted", "enumerate", "zip", "extend", "any", "all")
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "any", "all", "argmax", "argmin", "norm")
_DEFAULT, _TESTED, _FAINT, _LIKELY, _SURE = range(5)
"""The strengths of clues. A default comes from the item, and a test of truth suggests a bool if nothing else is known."""


@dataclass(eq=False)
class Evidence:
    """What is known of a reply, or of a part of one. The first of the strongest clues counts."""

    dtypes: list[tuple[int, np.dtype[Any]]] = field(default_factory=lambda: [(-1, I64)])
    ranks: list[tuple[int, int]] = field(default_factory=lambda: [(-1, 0)])
    parts: dict[Any, Evidence] = field(default_factory=dict)
    """By position, or by key."""
    elements: dict[int, Evidence] = field(default_factory=dict)
    """Of `reply[0]` and the like, which a tuple has as well as an array."""
    stand_ins: dict[tuple[int | None, bool], Unknown] = field(default_factory=dict)

    def stand_in(self, offset: int | None = 0, has_dtype: bool = True) -> Unknown:
        """Each tracing of a loop's body must get the same objects."""
        return self.stand_ins.setdefault((offset, has_dtype), Unknown(self, offset, has_dtype))

    def part(self, key: Any) -> Unknown:
        return self.parts.setdefault(key, Evidence()).stand_in()

    def guess(self) -> ReplyType:
        if self.parts:
            parts = tuple(part.guess() for part in self.parts.values())
            return Group(dict, parts, tuple(self.parts)) if 0 not in self.parts else Group(tuple, parts)
        dtypes, ranks = self.dtypes, self.ranks
        if self.elements:
            parts = tuple(self.elements[position].guess() for position in sorted(self.elements))
            is_tuple_like = len(set(parts)) > 1 or not isinstance(parts[0], Number | Tensor)
            if is_tuple_like and max(self.elements) == len(parts) - 1:
                return Group(tuple, parts)
            first = self.elements[min(self.elements)]
            dtypes = [*dtypes, *first.dtypes]
            ranks = [*ranks, (_LIKELY, _strongest(first.ranks)[1] + 1)]
        dtype, rank = _strongest(dtypes)[1], _strongest(ranks)[1]
        if rank:
            return Tensor(dtype, rank)
        return Number(next((cls for cls in NUMBERS if np.dtype(cls) == dtype), dtype.type))


def _strongest(clues: list[tuple[int, Any]]) -> tuple[int, Any]:
    return max(clues, key=operator.itemgetter(0))


@dataclass(frozen=True, eq=False)
class Unknown:
    """A reply, or something made of one."""

    evidence: Evidence
    offset: int | None
    """By how much its rank exceeds the reply's. None if it tells nothing of that."""
    has_dtype: bool
    """Whether its dtype is the reply's."""

    @property
    def is_whole(self) -> bool:
        return self.offset == 0 and self.has_dtype

    def derived(self, more: int | None, keeps_dtype: bool = True) -> Unknown:
        offset = None if more is None or self.offset is None else self.offset + more
        return self.evidence.stand_in(offset, self.has_dtype and keeps_dtype)

    def has_rank(self, rank: int, strength: int) -> None:
        if self.offset is not None and rank >= self.offset:
            self.evidence.ranks.append((strength, rank - self.offset))

    def holds(self, dtype: Any, strength: int) -> None:
        if self.has_dtype:
            self.evidence.dtypes.append((strength, usual(np.dtype(dtype))))

    def is_like(self, x: Any, strength: int) -> None:
        for option in _options(x):
            if isinstance(option, Array):
                self.holds(option.dtype, strength)
                self.has_rank(option.ndim, strength)
            elif is_number(option) or is_numpy(option):
                is_literal = type(option) is int  # as in `reply > 0`, which a float passes too
                self.holds(class_of(option), min(strength, _FAINT if is_literal else _LIKELY))
                self.has_rank(0, min(strength, _FAINT))


def _options(x: Any) -> list[Any]:
    return [option for _, option in x.options] if isinstance(x, Either) else [x]


def _unknown(x: Any) -> Unknown | None:
    """The one among the options of `x`, which is likely to be like the others."""
    found = next((option for option in _options(x) if isinstance(option, Unknown)), None)
    if found is not None:
        found.is_like(x, _LIKELY)
    return found


def _within(x: Any, depth: int = 0) -> Iterator[tuple[Any, int]]:
    """What the tuples and the short lists in `x` hold, each with its depth."""
    content = x.content if type(x) is List and x.unread is None else x
    if is_tuple(content) or isinstance(content, Elements):
        for item in content:
            yield from _within(item, depth + 1)
    else:
        yield x, depth


def _is_traced(function: Any) -> bool:
    """Whether a call only passes its arguments on."""
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, type):
        return users.module_of(function).partition(".")[0] not in ("builtins", "numpy")
    return isinstance(function, Function | users.Compiling) or users.is_traced(function)


class Inferring(Statements):
    unknown: dict[Place, Evidence]
    """For each `yield` whose reply has no type yet."""

    def unknown_reply(self, item: Any) -> Any:
        reply = self.unknown.setdefault(self.place, Evidence()).stand_in()
        reply.is_like(item, _DEFAULT)
        is_sent = self._any_truth().value
        return Either(((~is_sent, None), (is_sent, reply)))

    def _any_truth(self) -> Scalar:
        return Scalar(self.b.add_input(f"unknown.{tick()}", FLAG), True)

    def truth_of_other(self, x: Any) -> Any:
        if not isinstance(x, Unknown):
            return super().truth_of_other(x)
        x.holds(BOOL, _TESTED)
        x.has_rank(0, _FAINT)
        return self._any_truth()

    def assign(self, target: ast.expr, x: Any) -> None:
        unknown = _unknown(x)
        if unknown is None:
            return super().assign(target, x)
        if isinstance(target, ast.Tuple | ast.List):
            for position, part in enumerate(target.elts):
                item = unknown.evidence.part(position) if unknown.is_whole else unknown.derived(None, False)
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
        elif isinstance(target, ast.Subscript):
            unknown.is_like(self.visit(target), _LIKELY)
            unknown.derived(None).is_like(self.visit(target.value), _LIKELY)
        else:
            variable = self.frame.find(target.id) if isinstance(target, ast.Name) else None
            unknown.is_like(variable and variable.content, _LIKELY)
            super().assign(target, x)
        return None

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        if self.unknown:
            x, y = self.visit(node.target), self.visit(node.value)
            if _unknown(x) or _unknown(y):
                self.binary(OPERATORS[type(node.op)], x, y)
                return None
        return super().on_AugAssign(node)

    def binary(self, op: Callable[..., Any], x: Any, y: Any) -> Any:
        left, right = _unknown(x), _unknown(y)
        unknown = left or right
        if unknown is None:
            return super().binary(op, x, y)
        for side, other in ((left, y), (right, x)):
            if side is not None:
                _meets(side, op, other)
        if op in _COMPARISONS:
            return unknown.derived(0, False)
        if op is operator.matmul:
            return unknown
        return next((n for n in (*_options(x), *_options(y)) if isinstance(n, Array)), unknown)

    def unary(self, op: Callable[..., Any], x: Any) -> Any:
        unknown = _unknown(x)
        if unknown is None:
            return super().unary(op, x)
        unknown.holds(I64, _FAINT)
        return unknown

    def attribute(self, x: Any, name: str) -> Any:
        if not isinstance(x, Unknown):
            return super().attribute(x, name)
        x.has_rank(1, _LIKELY)
        if name in ("shape", "size", "ndim", "dtype"):
            return x.derived(None, False)
        return x.derived(0 if name in ("copy", "astype", "T") else None, name != "astype")

    def subscripted(self, run: Callable[[Any, Any], Any], owner: Any, key: Any) -> Any:
        keys = key if type(key) is tuple else (key,)
        bounds = [n for entry in keys if isinstance(entry, slice) for n in (entry.start, entry.stop, entry.step)]
        bound, index, whole = _integers(bounds), _integers(keys), _unknown(owner)
        if bound is not None:
            bound.has_rank(0, _SURE)
        if whole is not None and type(key) is str:
            return whole.evidence.part(key)
        if whole is not None and whole.is_whole and type(key) is int and key >= 0:
            return whole.evidence.elements.setdefault(key, Evidence()).stand_in()
        if whole is not None:
            whole.has_rank(max(1, sum(entry is not None and entry is not ... for entry in keys)), _LIKELY)
            dropped = sum(not isinstance(entry, slice) and entry is not None and entry is not ... for entry in keys)
            return whole.derived(sum(entry is None for entry in keys) - dropped)
        if index is not None:
            index.has_rank(0, _DEFAULT if isinstance(owner, Array) else _SURE)
            return index.derived(owner.ndim - 1 if isinstance(owner, Array) and len(keys) == 1 else None, False)
        return super().subscripted(run, owner, key) if bound is None else owner

    def iterate(self, node: ast.AST, items: Any, body: Callable[[Any], None]) -> None:
        unknown = _unknown(items)
        if unknown is None:
            return super().iterate(node, items, body)
        unknown.has_rank(1, _LIKELY)
        self.branch(self._any_truth().value, lambda: body(unknown.derived(-1)), lambda: None)
        return None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.unknown or _is_traced(function):
            return super().call(function, *args, **kwargs)
        if isinstance(function, Unknown):
            return function
        given = [*_within((*args, *kwargs.values()), -1)]
        found = [(unknown, depth) for x, depth in given if (unknown := _unknown(x)) is not None]
        if not found:
            return super().call(function, *args, **kwargs)
        results = [_passed(unknown, depth, function, [x for x, _ in given]) for unknown, depth in found]
        return next((x for x in results if not isinstance(x, Unknown)), results[0])


def _integers(entries: Any) -> Unknown | None:
    found = [unknown for unknown in map(_unknown, entries) if unknown is not None]
    for unknown in found:
        unknown.holds(I64, _SURE)
    return found[0] if found else None


def _meets(unknown: Unknown, op: Callable[..., Any], other: Any) -> None:
    """An array is added to its like, and scaled by a number."""
    unknown.holds(I64, _FAINT)
    for x in _options(other):
        if not isinstance(x, Array) or op in (operator.add, operator.sub):
            unknown.is_like(x, _LIKELY)
        elif op is operator.matmul:
            unknown.holds(x.dtype, _LIKELY)
            unknown.has_rank(1, _FAINT)
        else:
            unknown.holds(F64 if kind_of(x.dtype) == "f" else I64, _LIKELY)
            unknown.has_rank(0, _FAINT)


def _passed(unknown: Unknown, depth: int, function: Any, arguments: list[Any]) -> Any:
    """Notes what a function of Python's or NumPy's suggests, and gives what stands for its result.

    `depth` counts the lists and tuples around `unknown`.
    """
    name = getattr(function, "__name__", None) or getattr(function, "name", "")
    is_numpys = users.module_of(function).startswith("numpy")
    named = [x for x in arguments if isinstance(x, np.dtype) or any(x is cls for cls in _CLASSES)]
    arrays = [x for argument in arguments for x in _options(argument) if isinstance(x, Array)]
    if any(function is cls for cls in _CLASSES) or function is range:
        unknown.holds(I64 if function is range else function, _TESTED if function is bool else _LIKELY)
        unknown.has_rank(0, _LIKELY)
        return unknown.derived(None, False)
    if any(function is other for other in _JOINS) and arrays:
        unknown.derived(depth - 1 if depth > 1 else 0).is_like(arrays[0], _SURE)
        return arrays[0] if function is np.concatenate else unknown.derived(None, False)
    for dtype in named:
        unknown.holds(dtype, _LIKELY)
    if any(function is other for other in _CONVERSIONS):
        unknown.has_rank(0 if depth else 1, _FAINT)
        return unknown.derived(depth)
    if not depth and (name in _OF_SEQUENCES or (is_numpys and name in _REDUCTIONS)):
        unknown.has_rank(1, _LIKELY)
        return unknown.derived(None, name != "len")
    for x in arguments:
        if x is np.ndarray:
            unknown.has_rank(1, _LIKELY)
        elif name in ("append", "min", "max", "minimum", "maximum"):
            for option in _options(x):
                if isinstance(option, Array):
                    unknown.holds(option.dtype, _LIKELY)
                else:
                    unknown.is_like(option, _LIKELY)
    if isinstance(function, np.ufunc) or name in ("abs", "min", "max"):
        return unknown
    return unknown.derived(None, False)


_CLASSES = (*NUMBERS, *np.sctypeDict.values())
