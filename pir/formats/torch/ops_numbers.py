"""Python's own arithmetic, on sizes and on what `item` gives; and assertions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from pir.compose.sizes import at_least, at_most, pick
from pir.dialects.building.value import Value
from pir.formats.torch import layouts
from pir.formats.torch.document import Declared
from pir.formats.torch.rules import Call, Scalar, one_of, rule
from pir.formats.torch.symbols import Unreadable

_OPERATORS = "add sub mul truediv floordiv mod pow eq ne lt le gt ge and_ or_ lshift rshift"


def _enter(name: str, function: Callable[..., Any]) -> None:
    rule(f"_operator.{name}")(lambda n, x, y, /: function(n.b.value(x), y))


for _name in _OPERATORS.split():
    _enter(_name, getattr(operator, _name))

rule("_operator.neg")(lambda n, x, /: -x)
rule("_operator.pos")(lambda n, x, /: x)
rule("math.trunc torch.sym_int")(lambda n, x, /: n.b.value(x).astype("int64"))
rule("torch.sym_float")(lambda n, x, /: n.b.value(x).astype("float64"))
rule("torch.sym_not")(lambda n, x, /: ~n.b.value(x))
rule("torch._sym_sqrt torch.sym_sqrt")(lambda n, x, /: n.b.sqrt(x))
rule("torch.sym_max")(lambda n, x, y, /: at_least(n.b, x, y))
rule("torch.sym_min")(lambda n, x, y, /: at_most(n.b, x, y))
rule("torch.sym_ite")(lambda n, condition, x, y, /: pick(n.b, condition, x, y))

rule("item _local_scalar_dense")(lambda n, x, /: x.reshape(()))
rule("is_nonzero")(lambda n, x, /: x.reshape(()).astype(bool))
rule("sym_size", wide=False)(lambda n, x, /, dim: n.b.dims(x)[dim])
rule("sym_numel", wide=False)(lambda n, x, /: math.prod(n.b.dims(x)))


def _layout(n: Call) -> Declared:
    assert n.first.declared is not None
    return n.first.declared


@rule("sym_stride sym_storage_offset", wide=False)
def stride(n: Call, x: Value, /, dim: int | None = None) -> Scalar:
    try:
        return n.draft.size(_layout(n).offset if dim is None else _layout(n).strides[dim])
    except Unreadable:
        return None


@rule("sym_is_contiguous")
def is_contiguous(n: Call, x: Value, /, memory_format: int = 1) -> bool:
    orders = {1: range(x.rank), 2: (0, 2, 3, 1), 3: (0, 2, 3, 4, 1)}
    order = one_of(orders, memory_format, "the memory format")
    return len(order) == x.rank and layouts.is_dense(_layout(n), order)


@rule("_assert_scalar _assert_async")
def assertion(n: Call, condition: Scalar, /, assert_msg: str = "an assertion of the model's failed") -> None:
    n.draft.insist(n.b.value(condition).astype(bool), assert_msg)


@rule("sym_constrain_range sym_constrain_range_for_size")
def constrain(n: Call, size: Scalar, /, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        n.draft.insist(size >= min, f"a size is below {min}")
    if max is not None:
        n.draft.insist(size <= max, f"a size is above {max}")


@rule("_assert_tensor_metadata", wide=False)
def assert_metadata(n: Call, x: Value, /, size: Any = None, stride: Any = None) -> None:
    """It holds already: every tensor has the type that the export declares."""
