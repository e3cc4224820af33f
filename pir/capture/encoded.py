"""The uses of an encoded array that leave it encoded. They follow the methods of `EncodedArray`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir.capture.flow import Flow
from pir.capture.objects import Array, Scalar
from pir.capture.views import is_integer
from pir.capture.weights import Encoded
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.value import Value
from pir.numpy.operands import as_value
from pir.weights.encoded import EncodedArray


def constant(flow: Flow, make: Callable[[], EncodedValue], original: EncodedArray | None) -> Encoded:
    with flow.b.inside(flow.b.root):  # every later region must see it
        cell = Encoded(make(), original)
    cell.born, cell.is_constant, flow.has_encoded = -1, not flow.needs.decodes, True
    return cell


def decoded(x: Any) -> Any:
    """A new array in the place of an encoded one. It is decoded here, and not where the function begins."""
    return Array(x.value.decoded()) if isinstance(x, Encoded) else x


def _part(flow: Flow, x: Encoded, number: int | None) -> Encoded:
    """A matrix of a stack, or with None the transpose."""

    def make() -> EncodedValue:
        return x.value.mT if number is None else x.value.part(number)

    if not x.is_constant:
        return Encoded(make())
    if number not in x.parts:
        original = None
        if x.original is not None:
            original = x.original.mT if number is None else x.original[number]
        x.parts[number] = constant(flow, make, original)
    return x.parts[number]


def transposed(flow: Flow, x: Encoded) -> Encoded:
    return _part(flow, x, None)


def take_rows(x: Encoded, rows: Any) -> Encoded:
    if not x.value.has_rows:
        raise ValueError("the blocks of this encoded array lie along its first axis, so its rows cannot stay encoded")
    return Encoded(x.value.part(rows))


def load(flow: Flow, x: Encoded, key: tuple[Any, ...], is_tuple: bool) -> Any:
    """`x[key]`, for a key as the builder takes it. None where that is a subscript of the whole decoded array."""
    first, *rest = key or (...,)
    if not x.value.has_rows or not all(n is None or n is ... or isinstance(n, slice) for n in rest):
        return None
    if isinstance(first, slice):
        part = x.value.part(first)
        if not is_tuple and (first.step is None or (type(first.step) is int and first.step == 1)):
            return Encoded(part)
        rows = part.decoded()
    elif is_integer(first) and x.ndim > 2 and not is_tuple:
        return Encoded(x.value.part(first)) if isinstance(first, Value) else _part(flow, x, int(first))
    elif first is None or first is ... or (ids := as_value(flow.b, first)).dtype.kind not in "iu":
        return None
    else:
        rows = x.value.rows(ids)
    return Array(rows[(slice(None),) * (rows.rank - x.ndim + 1) + tuple(rest)] if rest else rows)


def applied(flow: Flow, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of one of NumPy's functions that needs no decoded operand, or else None."""
    if name == "transpose" and len(args) == 1 and not kwargs and args[0].ndim <= 2:
        return transposed(flow, args[0]) if args[0].ndim == 2 else args[0]
    if name not in ("matmul", "dot") or len(args) != 2 or kwargs:
        return None
    x, y = args
    if not (isinstance(x, Array) and isinstance(y, Array) and x.ndim and y.ndim):
        return None
    if isinstance(y, Encoded) and y.ndim == 2:
        result = y.value.after(flow.value(decoded(x)))
    elif isinstance(x, Encoded) and x.ndim == 2 and (y.ndim <= 2 or name == "matmul"):
        result = x.value.before(flow.value(decoded(y)))
    else:
        return None
    return Array(result) if result.rank else Scalar(result, False)
