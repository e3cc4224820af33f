"""Pooling over the spatial axes of [batch, channels, *spatial]."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
)

from pir.dialects.base import Ints, Setting, common_dtype
from pir.dialects.conv import ConvTransposeOp
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import extreme, wide_dtype
from pir.dialects.shape import count_up
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import BOOL, I32, AnyTensor, DType
from pir.dialects.window import WindowOp

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class SlidingOp(WindowOp):
    """Gives one element for each window of size `kernel`. With `ceil`, a last one that runs past the padding counts too."""

    x = operand_def(AnyTensor)
    kernel: Setting[Ints] = Setting(Ints)
    ceil: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        sizes = self.window(x, self.kernel, self.ceil).output_sizes(s, x.shape[2:], overhang=True)
        return Spec(x.shape[:2] + sizes, common_dtype("iuf", x))


class PoolOp(SlidingOp):
    """Combines the elements under each window, without the padding."""

    COMBINE: ClassVar[str]
    UFUNC: ClassVar[str]

    def identity(self, dtype: DType) -> Any:
        raise NotImplementedError

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        wide = wide_dtype(out.dtype)
        total = out if wide == out.dtype else k.scratch(out.shape, wide)
        total.fill(self.identity(wide))
        for _, source, target in self.window(x, self.kernel).taps(x.shape[2:], out.shape[2:]):
            getattr(k.xp, self.UFUNC)(total[target], x[source], out=total[target])
        if total is not out:
            k.xp.copyto(out, total, casting="same_kind")


@irdl_op_definition
class MaxPoolOp(PoolOp):
    """The maximum under each window."""

    name = "pir.max_pool"
    COMBINE, UFUNC = "max", "maximum"

    def identity(self, dtype: DType) -> Any:
        return extreme(dtype, False)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        """Each window's gradient goes to its first maximum."""
        positions = b.emit(ArgMaxPoolOp, x, **self.settings)
        batch, channels, *_ = sizes = b.dims(x)
        ones = [1] * (x.rank - 2)
        planes = b.arange(batch * channels).reshape(batch, channels, *ones)
        zeros = b.zeros([batch * channels, b.count(x, range(2, x.rank))], x.dtype)
        if self.may_miss(x):
            g = b.where(positions < 0, 0, g)
        return [b.scatter(zeros, [planes, positions], g, mode="add").reshape(sizes)]

    def may_miss(self, x: Value) -> bool:
        """Whether some window could meet nothing but padding."""
        window = self.window(x, self.kernel)
        pads = zip(window.kernel, window.before, window.after, strict=True)
        return max(window.dilations) > 1 or any(max(before, after) >= taps for taps, before, after in pads)


@irdl_op_definition
class SumPoolOp(PoolOp):
    """The sum under each window."""

    name = "pir.sum_pool"
    COMBINE, UFUNC = "add", "add"

    def identity(self, dtype: DType) -> Any:
        return 0

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        batch, channels, *sizes = b.dims(x)
        counts, w = b.dims(g)[2:], self.window(x, self.kernel)
        # The image with all the padding that any window meets. With `ceil` that is more than `pads` says.
        padded = [
            n * s + (taps - 1) * d for n, s, taps, d in zip(counts, w.strides, w.kernel, w.dilations, strict=True)
        ]
        planes, ones = g.reshape(batch * channels, 1, *counts), b.ones([1, 1, *w.kernel], g.dtype)
        spread = b.emit(ConvTransposeOp, planes, ones, *padded, strides=w.strides, dilations=w.dilations)
        inner = [slice(before, before + size) for before, size in zip(w.before, sizes, strict=True)]
        return [spread.reshape(batch, channels, *padded)[..., *inner]]


@irdl_op_definition
class ArgMaxPoolOp(SlidingOp):
    """Where each window's first maximum or NaN is, counted row-major over the spatial axes; -1 if it meets no element."""

    name = "pir.argmax_pool"

    def infer(self, s: Sizes, x: Spec) -> Spec:
        s.require(s.product(x.shape[2:]) < 2**31, "an image of shape {} is too large", x.shape)
        return Spec(super().infer(s, x).shape, I32)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        xp, area = k.xp, math.prod(x.shape[2:])
        positions = k.scratch((area,), I32)
        count_up(k, positions)
        positions = positions.reshape(x.shape[2:])
        taps = list(self.window(x, self.kernel).taps(x.shape[2:], out.shape[2:]))
        at_once = max(1, k.chunk_bytes // max(1, 8 * area * x.itemsize))  # planes that stay in cache
        channels = max(1, min(x.shape[1], at_once))
        images = max(1, min(len(x), at_once // channels))
        scratch = [k.scratch((images, channels, *out.shape[2:]), dtype) for dtype in (x.dtype, BOOL, BOOL)]
        out.fill(-1)
        for n, c in itertools.product(range(0, len(x), images), range(0, x.shape[1], channels)):
            planes, found = x[n : n + images, c : c + channels], out[n : n + images, c : c + channels]
            best, wins, nan = (array[: len(planes), : planes.shape[1]] for array in scratch)
            best.fill(extreme(x.dtype, False))
            for _, source, target in reversed(taps):  # so that the first of equals wins
                xp.greater_equal(planes[source], best[target], out=wins[target])
                xp.not_equal(planes[source], planes[source], out=nan[target])
                xp.logical_or(wins[target], nan[target], out=wins[target])
                xp.copyto(found[target], positions[source], where=wins[target])
                xp.maximum(best[target], planes[source], out=best[target])
