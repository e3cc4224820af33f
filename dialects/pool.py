"""Pooling over the spatial axes of [batch, channels, *spatial]."""

from __future__ import annotations

from typing import Any, ClassVar

from pir.dialects.base import Ints, Setting, common_dtype
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import extreme
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import DType
from pir.dialects.window import WindowOp


class PoolOp(WindowOp):
    """Combines the elements under a window of size `kernel`, without the padding.

    With `ceil`, a last window that runs past the padding counts too.
    """

    COMBINE: ClassVar[str]
    UFUNC: ClassVar[str]
    kernel: Setting[Ints] = Setting(Ints)
    ceil: Setting[bool] = Setting(bool, False)

    def identity(self, dtype: DType) -> Any:
        raise NotImplementedError

    def infer(self, s: Sizes, x: Spec) -> Spec:
        sizes = self.window(x, self.kernel, self.ceil).output_sizes(s, x.shape[2:])
        return Spec(x.shape[:2] + sizes, common_dtype("iuf", x))

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        out.fill(self.identity(out.dtype))
        for _, source, target in self.window(x, self.kernel).taps(x.shape[2:], out.shape[2:]):
            getattr(k.xp, self.UFUNC)(out[target], x[source], out=out[target])


class MaxPoolOp(PoolOp):
    """The maximum under each window."""

    name = "pir.max_pool"
    COMBINE, UFUNC = "max", "maximum"

    def identity(self, dtype: DType) -> Any:
        return extreme(dtype, False)


class SumPoolOp(PoolOp):
    """The sum under each window."""

    name = "pir.sum_pool"
    COMBINE, UFUNC = "add", "add"

    def identity(self, dtype: DType) -> Any:
        return 0
