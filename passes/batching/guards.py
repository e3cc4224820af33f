"""Tells, before an op runs on a batch, whether it would fail for some lane."""

from __future__ import annotations

from collections.abc import Sequence

from pir.base.dtypes import is_inexact
from pir.dialects import array
from pir.dialects.base import LiteralOp, Op, TensorOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, WhileOp
from pir.dialects.factorisation import FactoringOp
from pir.dialects.index import IndexedOp
from pir.dialects.maps import MapOp
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.python import RaiseOp
from pir.dialects.shape import CheckOp
from pir.dialects.sizes import Spec
from pir.dialects.slicing import IndexOp, WriteOp
from pir.dialects.types import type_of
from pir.errors import VerifyError
from pir.passes.batching.forecast import Forecast
from pir.passes.batching.rules import Operand
from pir.passes.batching.terms import Terms


def has_precondition(op: Op) -> bool:
    if not isinstance(op, TensorOp) or type(op).precondition is TensorOp.precondition:
        return False
    return not is_inexact(type_of(op.result).dtype) and op.can_fail()


def can_fail(op: Op, forecast: Forecast) -> bool:
    """In a run for which the forecast holds. The ops in a region answer for themselves."""
    if isinstance(op, MapOp) and not forecast.variation.enters(op):
        return any(isinstance(inner, Op) and not inner.regions and inner.can_fail() for inner in op.walk())
    if isinstance(op, IfOp | WhileOp | MapOp | LiteralOp | CustomGradientOp):
        return False
    if isinstance(op, TensorOp):
        return op in forecast.open or op.CHECKS_DATA or op.SIZED_BY_DATA or has_precondition(op)
    return op.can_fail()


def is_foreseeable(op: Op) -> bool:
    """Whether `would_pass` knows every way in which `op` can fail."""
    if isinstance(op, TensorOp):
        return isinstance(op, IndexedOp) or not (op.CHECKS_DATA or op.SIZED_BY_DATA)
    return isinstance(op, RaiseOp | array.ArrayReadOp | array.ArrayPopOp | array.ArrayAddOp)


def fails_alike(op: Op, varies: Sequence[bool]) -> bool:
    """Whether an op that is not foreseeable fails for all the lanes that come to it, if for any."""
    return not any(varies) or isinstance(op, array.ArrayOp) or (isinstance(op, FactoringOp) and not varies[0])


def fails_as_one_lane(op: Op, varies: Sequence[bool], forecast: Forecast) -> bool:
    """Whether `op` fails on a batch only where it would for each lane, and with the same message."""
    if isinstance(op, IndexOp | CheckOp | array.ArrayReadOp | array.ArrayPopOp):
        return not any(varies[1:])
    if isinstance(op, IndexedOp) and op not in forecast.open:
        return not any(varies[_first_index(op) :])
    return not any(varies)


def _first_index(op: IndexedOp) -> int:
    return 2 if isinstance(op, WriteOp) else 1


def would_pass(b: Builder, op: Op, operands: Sequence[Operand], forecast: Forecast) -> Value | None:
    """False if some lane would fail a check that can be made ahead. None if there is no such check."""
    s = Terms(b)
    try:
        if isinstance(op, array.ArrayOp):
            _check_position(s, op, operands)
        elif isinstance(op, TensorOp) and not op.SIZED_BY_DATA:
            _check_tensors(s, op, operands, op in forecast.open)
    except VerifyError:
        return b.constant(False)
    return s.all_hold()


def _check_tensors(s: Terms, op: TensorOp, operands: Sequence[Operand], checks_shapes: bool) -> None:
    specs = [Spec(tuple(map(s.term, x.dims)), x.value.dtype) for x in operands[: op.tensor_count]]
    if checks_shapes:
        op.specs(s, [*specs, *(s.term(x.value) for x in operands[op.tensor_count :])])
    if isinstance(op, IndexedOp):
        for index, size in zip(operands[_first_index(op) :], specs[0].shape[op.axis :], strict=False):
            s.position(s.term(index.value.astype("int64")), size, "an axis of size")
    if has_precondition(op) and (needed := op.precondition(s.b, *(x.value for x in operands))):
        s.require(s.term(needed[1]), needed[2])


def _check_position(s: Terms, op: Op, operands: Sequence[Operand]) -> None:
    if not is_foreseeable(op):
        return
    length = s.term(s.b.length(operands[0].value))
    position = s.term(operands[-1].value) if len(operands) > 1 else -1
    last = length if isinstance(op, array.ArrayAddOp) else length - 1
    s.require((position >= -length) & (position <= last), "the position is out of range")
