"""The test that stands between 64-bit integers and Python's own."""

from __future__ import annotations

from typing import Any

import numpy as np
from xdsl.irdl import irdl_op_definition

from pir.dialects.base import Setting, common_dtype
from pir.dialects.elementwise import BinaryOp
from pir.dialects.kernel import Array, Kernel, Scalar
from pir.dialects.sizes import Spec
from pir.dialects.types import BOOL, F64, I64, DType
from pir.errors import VerifyError

_UFUNCS = {"add": "add", "sub": "subtract", "mul": "multiply"}
_FAR_OFF = 2.0**62
"""A result that has wrapped is off by a multiple of 2**64, which is far more than a float's rounding."""


@irdl_op_definition
class OverflowsOp(BinaryOp):
    """Whether the `add`, `sub` or `mul` of `x` and `y`, which are `i64`, wraps around. `of` says which."""

    name = "pir.overflows"
    REUSES = slice(0)
    of: Setting[str] = Setting(str)

    def result_dtype(self, x: Spec, y: Spec) -> DType:
        if self.of not in _UFUNCS:
            raise VerifyError(f"`of` is {self.of!r}, and not one of {', '.join(_UFUNCS)}")
        if common_dtype("i", x, y) != I64:
            raise VerifyError(f"needs int64 operands, found {x.dtype}")
        return BOOL

    def compute(self, k: Kernel, out: Array, x: Array, y: Array) -> None:
        ufunc, wrapped, near = getattr(k.xp, _UFUNCS[self.of]), k.scratch(out.shape, I64), k.scratch(out.shape, F64)
        ufunc(x, y, out=wrapped)
        ufunc(x, y, out=near, dtype=np.float64)
        k.xp.subtract(near, wrapped, out=near)
        k.xp.greater_equal(k.xp.abs(near, out=near), _FAR_OFF, out=out)

    def scalar(self, s: Scalar[Any], x: Any, y: Any) -> Any:
        if self.of != "mul":  # the sign of the result is then not the one that its terms agree on
            result = s.op(self.of, x, y)
            other = s.op("xor", y, result) if self.of == "add" else s.op("xor", x, y)
            return s.op("lt", s.op("and", s.op("xor", x, result), other), s.constant(0, I64))
        near = s.op(self.of, s.cast(x, F64), s.cast(y, F64))
        gap = s.op("abs", s.op("sub", near, s.cast(s.op(self.of, x, y), F64)))
        return s.op("ge", gap, s.constant(_FAR_OFF, F64))
