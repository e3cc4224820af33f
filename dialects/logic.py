"""Elementwise comparisons, logic on bools and bits, and selection."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    traits_def,
)
from xdsl.traits import (
    Commutative,
)

from pir.base.dtypes import ALL_KINDS
from pir.dialects.base import common_dtype
from pir.dialects.elementwise import BinaryOp, ElementwiseOp, UnaryOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Spec
from pir.dialects.types import BOOL, AnyTensor, DType
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class CompareOp(BinaryOp):
    def result_dtype(self, x: Spec, y: Spec) -> DType:
        common_dtype(ALL_KINDS, x, y)
        return BOOL


@irdl_op_definition
class EqualOp(CompareOp):
    """`x == y`."""

    name = "pir.eq"
    traits = traits_def(Commutative())
    UFUNC = "equal"


@irdl_op_definition
class NotEqualOp(CompareOp):
    """`x != y`."""

    name = "pir.ne"
    traits = traits_def(Commutative())
    UFUNC = "not_equal"


@irdl_op_definition
class LessOp(CompareOp):
    """`x < y`."""

    name = "pir.lt"
    UFUNC = "less"


@irdl_op_definition
class LessEqualOp(CompareOp):
    """`x <= y`."""

    name = "pir.le"
    UFUNC = "less_equal"


@irdl_op_definition
class GreaterOp(CompareOp):
    """`x > y`."""

    name = "pir.gt"
    UFUNC = "greater"


@irdl_op_definition
class GreaterEqualOp(CompareOp):
    """`x >= y`."""

    name = "pir.ge"
    UFUNC = "greater_equal"


class BitOp(BinaryOp):
    KINDS = "biu"


def _unless_always(flag: bool, x: Value, y: Value) -> Value | None:
    """The other operand, where one is the scalar bool `flag`."""
    for kept, other in ((x, y), (y, x)):
        if other.dtype == BOOL and other.rank == 0 and other.const is not None and bool(other.const) == flag:
            return kept
    return None


@irdl_op_definition
class AndOp(BitOp):
    """`x & y`."""

    name = "pir.and"
    traits = traits_def(Commutative())
    UFUNC = "bitwise_and"

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        return _unless_always(True, x, y)


@irdl_op_definition
class OrOp(BitOp):
    """`x | y`."""

    name = "pir.or"
    traits = traits_def(Commutative())
    UFUNC = "bitwise_or"

    def simplify(self, b: Builder, x: Value, y: Value) -> Value | None:
        return _unless_always(False, x, y)


@irdl_op_definition
class XorOp(BitOp):
    """`x ^ y`."""

    name = "pir.xor"
    traits = traits_def(Commutative())
    UFUNC = "bitwise_xor"


@irdl_op_definition
class NotOp(UnaryOp):
    """`~x`."""

    name = "pir.not"
    UFUNC = "invert"
    KINDS = "biu"

    def simplify(self, b: Builder, x: Value) -> Value | None:
        return x.source(0) if isinstance(x.op, NotOp) else None


@irdl_op_definition
class ShiftLeftOp(BinaryOp):
    """`x << y`."""

    name = "pir.shl"
    UFUNC = "left_shift"
    KINDS = "iu"


@irdl_op_definition
class ShiftRightOp(BinaryOp):
    """`x >> y`. A signed `x` keeps its sign."""

    name = "pir.shr"
    UFUNC = "right_shift"
    KINDS = "iu"


@irdl_op_definition
class SelectOp(ElementwiseOp):
    """`x` where `condition` holds, and `y` elsewhere."""

    name = "pir.select"
    condition = operand_def(AnyTensor)
    x = operand_def(AnyTensor)
    y = operand_def(AnyTensor)
    REUSES = slice(1, 3)

    def result_dtype(self, condition: Spec, x: Spec, y: Spec) -> DType:
        if condition.dtype != BOOL:
            raise VerifyError(f"the condition must be bool, found {condition.dtype}")
        return common_dtype(ALL_KINDS, x, y)

    def compute(self, k: Kernel, out: Array, condition: Array, x: Array, y: Array) -> None:
        if out is condition or (out is x and x is not y):  # these must be read before `out` is written
            unmet = k.scratch(condition.shape, BOOL)
            k.xp.invert(condition, out=unmet)
            rest = k.scratch(y.shape, y.dtype) if out is y else y
            if rest is not y:
                k.xp.copyto(rest, y)
            k.xp.copyto(out, x)
            k.xp.copyto(out, rest, where=unmet)
        else:
            k.xp.copyto(out, y)
            k.xp.copyto(out, x, where=condition)

    def simplify(self, b: Builder, condition: Value, x: Value, y: Value) -> Value | None:
        if condition.rank == 0 and condition.const is not None and x.type == y.type and x.size is not None:
            return x if condition.const else y
        return None

    def vjp(self, b: GradientBuilder, g: Value, out: Value, condition: Value, x: Value, y: Value) -> Gradients:
        return [None, b.where(condition, g, 0), b.where(condition, 0, g)]
