"""How an ONNX op is declared: one function, whose signature says what the op takes.

    @rule("Gemm")
    def gemm(n: Node, a: Value, b: Value, c: Value | None = None, *, alpha: float = 1.0) -> Value: ...

Positional parameters are the inputs, and keyword-only ones the attributes. A node is checked against them, so an
attribute that a rule does not know is refused and never ignored. An input annotated `Value` is a tensor of known
rank, `AnyRank` any tensor, `Items` a sequence, and `Item` anything.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from pir.dialects.building.value import Value
from pir.errors import LoadError, suggestion
from pir.formats.onnx import proto, wire

Ints = Sequence[int]
Floats = Sequence[float]
Texts = Sequence[str]
Float16 = Literal["widened", "exact", "own"]
"""What a rule gets for float16 inputs: float32; float16 unless one is a `Half`, as it rounds nothing; or all as it is."""
MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own ops."""
F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTES: dict[str, tuple[int, str, Callable[[proto.Attribute], Any]]] = {
    "float": (1, "a float", lambda a: a.number),
    "int": (2, "an integer", lambda a: a.integer),
    "str": (3, "a string", lambda a: a.text),
    "proto.Tensor": (4, "a tensor", lambda a: a.tensor),
    "proto.Graph": (5, "a graph", lambda a: a.graph),
    "Floats": (6, "a list of floats", lambda a: wire.fixed(a.numbers, "<f4").tolist()),
    "Ints": (7, "a list of integers", lambda a: wire.integers(a.integers)),
    "Texts": (8, "a list of strings", lambda a: a.texts),
    "proto.SparseTensor": (11, "a sparse tensor", lambda a: a.sparse),
    "proto.Kind": (13, "a type", lambda a: a.kind),
}
"""For each annotation: ONNX's number for the attribute type, its name in a message, and how to read it."""


class Parameter(NamedTuple):
    name: str
    kind: str
    required: bool


@dataclass
class Rule:
    convert: Callable[..., Any]
    float16: Float16 = "widened"
    dtypes: tuple[int | None, ...] = ()
    """For each output, the input whose dtype it has, if any. By default that is the first floating-point one."""
    one_rank: bool = False
    """Whether all inputs must have the same rank."""
    moves: bool = False
    """Whether it only moves the elements of its first input, and so can move the codes of a quantised one."""
    sub_byte: bool = False
    """Whether it takes integers narrower than a byte."""

    @functools.cached_property
    def signature(self) -> tuple[list[Parameter], Parameter | None, dict[str, Parameter]]:
        """The inputs, the one that repeats after them, and the attributes."""
        inputs, rest, attributes = [], None, {}
        for item in list(inspect.signature(self.convert).parameters.values())[1:]:
            kind = item.annotation.removesuffix(" | None")
            parameter = Parameter(item.name, kind, item.default is item.empty and kind == item.annotation)
            if item.kind is item.KEYWORD_ONLY:
                attributes[item.name.removesuffix("_")] = parameter
            elif item.kind is item.VAR_POSITIONAL:
                rest = parameter
            else:
                inputs.append(parameter)
        return inputs, rest, attributes

    def parameters(self, count: int) -> list[Parameter]:
        """One parameter for each of `count` inputs, and those that are left out after them."""
        inputs, rest, _ = self.signature
        if count > len(inputs) and rest is None:
            raise LoadError(f"it has {count} inputs, but takes at most {len(inputs)}")
        return inputs + [rest] * (count - len(inputs)) if rest else inputs

    def settings(self, given: dict[str, proto.Attribute]) -> dict[str, Any]:
        known, settings = self.signature[2], {}
        for name, attribute in given.items():
            if name not in known:
                raise LoadError(f"the attribute {name!r} is not supported{suggestion(name, known)}")
            code, description, read = _ATTRIBUTES[known[name].kind]
            if attribute.type not in (0, code) or (value := read(attribute)) is None:
                raise LoadError(f"the attribute {name!r} must be {description}")
            settings[known[name].name] = value
        for name, parameter in known.items():
            if parameter.required and name not in given:
                raise LoadError(f"the attribute {name!r} is missing")
        return settings


RULES: dict[str, Rule] = {}
"""The ops that have a rule, by `full_name`."""


def full_name(domain: str, op: str) -> str:
    """`Gemm` in the standard domain, and `com.microsoft:QGemm` in another."""
    return f"{domain}:{op}" if domain or ":" in op else op


def rule(*names: str, domain: str = "", **traits: Any) -> Callable[[F], F]:
    def register(convert: F) -> F:
        RULES.update(dict.fromkeys((full_name(domain, name) for name in names), Rule(convert, **traits)))
        return convert

    return register


def refuse(**features: Any) -> None:
    """Refuses, by its name, an input that is given or a setting that is true."""
    for name, given in features.items():
        if isinstance(given, Value) or given:
            raise LoadError(f"{'the input' if isinstance(given, Value) else 'this value of'} {name!r} is not supported")


def choice(value: str, what: str, *allowed: str) -> str:
    if value not in allowed:
        raise LoadError(f"{what} is {value!r}, which is not one of {', '.join(allowed)}")
    return value
