"""Ops on raw bits: reading them as another dtype, and drawing random ones."""

from __future__ import annotations

import os

import numpy as np
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
)

from pir.dialects.base import Setting, TensorOp
from pir.dialects.kernel import Array, Kernel
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import I64, AnyTensor, DType, as_dtype
from pir.errors import VerifyError


@irdl_op_definition
class BitCastOp(TensorOp):
    """The same bits, read as the dtype `to`, which is as wide as the operand's. Neither may be bool or complex."""

    name = "pir.bitcast"
    x = operand_def(AnyTensor)
    to: Setting[DType] = Setting(np.dtype)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        if self.to.itemsize != x.dtype.itemsize or {self.to.kind, x.dtype.kind} & {"b", "c"}:
            raise VerifyError(f"the bits of a {x.dtype} cannot be read as a {self.to}")
        return Spec(x.shape, as_dtype(self.to))

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.copyto(out.view(x.dtype), x)


@irdl_op_definition
class EntropyOp(TensorOp):
    """A random `tensor<i64>` from the operating system, new in each run.

    Several of them may be merged, and one in a loop may be hoisted. So a program has one, and hashes it with
    whatever tells its draws apart: that is pure, and so safe to fuse, to move and to compute again.
    """

    name = "pir.entropy"

    def infer(self, s: Sizes) -> Spec:
        return Spec((), I64)

    def foldable(self) -> bool:
        return False

    def compute(self, k: Kernel, out: Array) -> None:
        out.fill(int.from_bytes(os.urandom(8), signed=True))
