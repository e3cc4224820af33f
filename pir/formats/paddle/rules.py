"""How a Paddle op is declared: one function, whose signature says what the op takes.

    @rule("cumsum")
    def cumsum(n: Node, x: Value, axis: Number, *, flatten: bool = False) -> Value: ...

Positional parameters are the operands, and keyword-only ones the attributes. Each annotation says how its argument
is read. Versions of Paddle differ in what they pass as an operand, so one that is absent is looked for among the
attributes. A rule also serves its op's in-place twin, whose name ends in an underscore.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pir.base.dtypes import is_half, named
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import F32, ArrayType, DType
from pir.errors import LoadError
from pir.formats.paddle.document import Declared, Op, dtype_named
from pir.formats.paddle.draft import Draft
from pir.formats.paddle.variables import Item

# Operands. One that is annotated `Value` is a tensor of known rank, and an `Item` is taken as it is.
Unused = Any
Items = Value
"""A tensor array."""
Vector = list[Value]
Scalar = Value
"""A tensor of one element, at rank 0."""
Size = Any
"""An int, or a `tensor<i64>` value."""
Sizes = list[Size]
Number = int
"""An integer that must be known before the run."""
Numbers = list[Number]

# Attributes
Ints = Sequence[int]
Floats = Sequence[float]

F = TypeVar("F", bound=Callable[..., Any])
_LONGEST_SIZES = 4096


def _is_int(x: Any) -> bool:
    return type(x) is int and -(2**63) <= x < 2**63


def _is_number(x: Any) -> bool:
    return type(x) in (float, bool) or _is_int(x)


_ATTRIBUTES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "bool": ("a bool", lambda x: type(x) is bool),
    "int": ("an integer", _is_int),
    "float": ("a number", _is_number),
    "str": ("a string", lambda x: type(x) is str),
    "DType": ("a dtype", lambda x: type(x) is str),
    "Ints": ("a list of integers", lambda x: type(x) is list and all(map(_is_int, x))),
    "Floats": ("a list of numbers", lambda x: type(x) is list and all(map(_is_number, x))),
}


class Node:
    """What a rule knows of the op that it converts, apart from its operands and attributes."""

    def __init__(self, draft: Draft, op: Op) -> None:
        self.draft, self.op = draft, op
        self.b: Builder = draft.b
        self.name = op.name.removesuffix("_")

    @property
    def declared(self) -> Declared:
        """The declared type of the first result."""
        if not self.op.results or self.op.results[0] not in self.draft.document.types:
            raise LoadError("its result must be a dense tensor")
        return self.draft.document.types[self.op.results[0]]

    def wants(self, index: int) -> bool:
        """Whether anything reads a result."""
        return index < len(self.op.results) and self.op.results[index] in self.draft.variables.used

    def rounded(self, number: int, result: Item) -> Item:
        """A result in float16 or bfloat16, if its id is declared so."""
        declared = self.draft.document.types.get(number)
        if isinstance(result, Value) and declared and declared.element in ("float16", "bfloat16"):
            return result.astype(named(declared.element))
        return result

    def literal(self, numbers: Any, dtype: DType) -> Value:
        """A constant. Paddle writes integers as floats, so the ends of an integer type arrive rounded past them."""
        if dtype.kind not in "iu":
            return self.b.constant(numbers, dtype)
        limits = np.iinfo(dtype)
        flat = [0 if math.isnan(x) else int(min(max(x, limits.min), limits.max)) for x in np.ravel(numbers).tolist()]
        return self.b.constant(np.array(flat, dtype).reshape(np.shape(numbers)))

    def like(self, scalar: Value | float, dtype: DType) -> Value:
        """A scalar operand or attribute, in the dtype of the tensor that it goes with."""
        number = scalar.const if isinstance(scalar, Value) else scalar
        return self.b.value(scalar).astype(dtype) if number is None else self.literal(number, dtype)

    def sizes(self, x: Value | Vector) -> Sizes:
        if isinstance(x, list):
            return [size for part in x for size in self.sizes(part)]
        if x.size is None or x.size > _LONGEST_SIZES:
            raise LoadError(
                f"a {x.type} holds sizes or axes, so it must be short, and of a length known before the run"
            )
        numbers = self.b.known(x)
        return self.b.elements(x.astype(np.int64) if numbers is None else self.literal(numbers, np.dtype(np.int64)))

    def operand(self, index: int, name: str, kind: str) -> Any:
        number = self.op.operands[index] if index < len(self.op.operands) else 0
        if number:
            x = self.draft.variables.read(number) if kind == "Item" else self.draft.variables.ranked(number)
        elif kind in ("Scalar", "Size", "Sizes", "Number", "Numbers") and name in self.op.attributes:
            x = self.b.constant(self.attribute(name, "Floats" if kind.endswith("s") else "float"))
        else:
            return None
        found = "Vector" if isinstance(x, list) else "Items" if isinstance(x.type, ArrayType) else "Value"
        if kind in ("Item", found):
            return x
        if kind == "Scalar" and found == "Value":
            return x[0] if x.shape == (1,) else x.reshape(()) if x.rank else x
        if kind in ("Value", "Vector", "Items", "Scalar") or found == "Items":
            raise LoadError(f"operand {name!r} cannot be a {'vector' if isinstance(x, list) else x.type}")
        sizes = self.sizes(x)
        if kind.startswith("Number") and any(isinstance(size, Value) for size in sizes):
            raise LoadError(f"operand {name!r} must be known before the run")
        if not kind.endswith("s") and len(sizes) != 1:
            raise LoadError(f"operand {name!r} must have one element, not {len(sizes)}")
        return sizes if kind.endswith("s") else sizes[0]

    def attribute(self, name: str, kind: str) -> Any:
        if name not in self.op.attributes:
            return None
        value, (description, fits) = self.op.attributes[name], _ATTRIBUTES[kind]
        if not fits(value):
            raise LoadError(f"attribute {name!r} must be {description}")
        if kind == "DType":
            return None if value.startswith("Undefined") else dtype_named(value)
        return value


@dataclass(frozen=True)
class Rule:
    convert: Callable[..., Any]
    wide: bool
    """The op computes 16-bit floats in float32, and rounds only its results, as Paddle's kernels do."""
    draws: bool
    """The op draws random numbers."""

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.convert).parameters.values())[1:]

    def apply(self, n: Node) -> tuple[Any, ...]:
        """The op's results. A rule gives a tuple for several, a list for a vector, and None for one that it lacks."""
        count = len(n.op.operands)
        operands = [parameter for parameter in self.parameters if parameter.kind is not parameter.KEYWORD_ONLY]
        attributes = self.parameters[len(operands) :]
        if operands and operands[0].kind is inspect.Parameter.VAR_POSITIONAL:
            operands *= count
        if count > len(operands):
            raise LoadError(f"it has {count} operands, but takes {len(operands)}")
        given = [_argument(each, "operand", functools.partial(n.operand, i)) for i, each in enumerate(operands)]
        results = self.convert(
            n,
            *(map(_widened, given) if self.wide else given),
            **{parameter.name: _argument(parameter, "attribute", n.attribute) for parameter in attributes},
        )
        results = results if isinstance(results, tuple) else (results,)
        return tuple(map(n.rounded, n.op.results, results)) if self.wide else results


def _widened(x: Item) -> Item:
    if isinstance(x, list):
        return [_widened(part) for part in x]
    return x.astype(F32) if isinstance(x, Value) and is_half(x.dtype) else x


def _argument(parameter: inspect.Parameter, what: str, read: Callable[[str, str], Any]) -> Any:
    name, kind = parameter.name.removesuffix("_"), parameter.annotation.removesuffix(" | None")
    if kind == "Unused":
        return None
    if (value := read(name, kind)) is not None:
        return value
    if parameter.default is parameter.empty and kind == parameter.annotation:
        raise LoadError(f"{what} {name!r} is missing")
    return None if parameter.default is parameter.empty else parameter.default


RULES: dict[str, Rule] = {}


def rule(*names: str, wide: bool = False, draws: bool = False) -> Callable[[F], F]:
    def register(convert: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(convert, wide, draws)))
        return convert

    return register


def rule_for(name: str) -> Rule | None:
    return RULES.get(name) or RULES.get(name.removesuffix("_"))


def one_of(table: dict[str, Any], key: str, what: str) -> Any:
    if key not in table:
        raise LoadError(f"{what} is {key!r}, which is not one of {', '.join(table)}")
    return table[key]
