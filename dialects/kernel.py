"""What an op's reference kernel and its scalar form are given to work with."""

from __future__ import annotations

from typing import Protocol, TypeVar

from pir.base.kernel import Array, Kernel
from pir.dialects.types import DType

__all__ = ["Array", "Kernel", "Scalar"]

V = TypeVar("V")


class Scalar(Protocol[V]):
    """Emits the code for one element. The LLVM and CUDA emitters each implement it; a `V` has a `dtype`.

    The primitives, whose operands share a dtype:

    - `add sub mul neg abs`; `min max`, which pass NaN on; `pow`, whose integer exponent is not negative
    - `div rem`, which truncate integers, and give 0 for an integer divisor of 0
    - `eq ne lt le gt ge`; `select(condition, a, b)`
    - `and or xor not` on bools and integers; `shl shr`, which shift everything out at or past the width
    - on floats: `sqrt floor ceil round exp log tanh erf sigmoid`, and C's
      `cbrt log2 log10 log1p expm1 erfc lgamma tgamma sin cos tan asin acos atan sinh cosh asinh acosh atanh hypot
      atan2`
    """

    def op(self, primitive: str, *operands: V) -> V: ...

    def constant(self, value: float, dtype: DType) -> V: ...

    def cast(self, x: V, dtype: DType) -> V: ...
