"""Calls a rule: it checks a node's inputs against the rule, and gives it static ranks and float32 for float16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.base.dtypes import is_half, kind_of
from pir.dialects.building.value import Value
from pir.dialects.types import F32, ArrayType
from pir.errors import LoadError, VerifyError
from pir.formats.onnx import proto
from pir.formats.onnx.items import Item, Maybe
from pir.formats.onnx.node import Node
from pir.formats.onnx.precision import Half, before_rounding, half_of, marked
from pir.formats.onnx.rules import Parameter, Rule
from pir.formats.onnx.sub_byte import refuse_narrow

_DTYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")
"""With one of these, the dtype of a node's result is not that of an input."""


def apply(rule: Rule, n: Node, attributes: dict[str, proto.Attribute], inputs: Sequence[Item | None]) -> Sequence[Any]:
    parameters, settings = rule.parameters(len(inputs)), rule.settings(attributes)
    inputs = [*inputs, *[None] * (len(parameters) - len(inputs))]
    arguments = [_argument(n, *pair, i) for i, pair in enumerate(zip(parameters, inputs, strict=True), 1)]
    tensors = [i for i, parameter in enumerate(parameters) if parameter.kind == "Value"]
    for x in () if rule.sub_byte else arguments[rule.moves :]:
        refuse_narrow(x)

    def build(*ranked: Any) -> Sequence[Any]:
        results = rule.convert(n, *ranked, **settings)
        return [results] if isinstance(results, Value | Maybe) else results

    def convert(*ranked: Any) -> Sequence[Any]:
        try:
            return n.moved(ranked[0], lambda x: build(x, *ranked[1:])) if rule.moves else build(*ranked)
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            # Rules index and unpack lists whose lengths come from the file.
            found = ", ".join(str(x.type) if isinstance(x, Value) else "none" for x in ranked)
            raise VerifyError(f"its attributes and inputs ({found}) do not fit together: {error}") from None

    if not _widens(rule, arguments):
        return n.branches.for_each_rank(arguments, tensors, convert, rule.one_rank)
    wide = [_widened(n, rule, x) if half_of(x) else x for x in arguments]
    results = n.branches.for_each_rank(wide, tensors, convert, rule.one_rank)
    if any(settings.get(name) for name in _DTYPE_ATTRIBUTES):
        return results
    first = next(i for i, x in enumerate(arguments) if x is not None and kind_of(x.dtype) == "f")
    sources = rule.dtypes or [first] * len(results)
    return [marked(x, None if i is None else half_of(arguments[i])) for x, i in zip(results, sources, strict=False)]


def _argument(n: Node, parameter: Parameter, item: Item | None, number: int) -> Any:
    if item is None:
        if parameter.required:
            raise LoadError(f"input {number} is missing")
        return None
    if parameter.kind == "Item":
        return item
    value = n.branches.content(item)
    if isinstance(value.type, ArrayType) != (parameter.kind == "Items"):
        wanted = "a sequence" if parameter.kind == "Items" else "a tensor"
        raise LoadError(f"input {number} must be {wanted}, and is a {value.type}")
    return value


def _widens(rule: Rule, arguments: Sequence[Any]) -> bool:
    if rule.float16 == "exact":
        return any(isinstance(x, Half) for x in arguments)
    return rule.float16 == "widened" and any(map(half_of, arguments))


def _widened(n: Node, rule: Rule, x: Value) -> Value:
    if is_half(x.dtype) and x.ranked and rule.float16 == "widened":
        return before_rounding(x).astype(F32)
    return marked(n.branches.widened(x), None)
