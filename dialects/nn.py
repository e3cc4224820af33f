"""Layers that are defined by simpler ops, and that fuse into one kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
)

from pir.dialects.base import CompositeOp, Ints, Setting, check_axes, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import AnyTensor

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class RescalingOp(CompositeOp):
    """Rescales the elements along `axes`, each group by its own statistics."""

    x = operand_def(AnyTensor)
    axes: Setting[Ints] = Setting(Ints)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axes(self.axes, x.rank)
        return Spec(x.shape, common_dtype("f", x))

    def expand(self, b: Builder, x: Value) -> Value:
        return self.rescale(b, x.astype(wide_dtype(x.dtype))).astype(x.dtype)

    def rescale(self, b: Builder, x: Value) -> Value:
        raise NotImplementedError

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [self.unscale(b, *(v.astype(wide_dtype(x.dtype)) for v in (g, out, x))).astype(x.dtype)]

    def unscale(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Value:
        """The gradient of `rescale`."""
        raise NotImplementedError


@irdl_op_definition
class SoftmaxOp(RescalingOp):
    """`exp(x)` over its sum along `axes`."""

    name = "pir.softmax"

    def rescale(self, b: Builder, x: Value) -> Value:
        powers = b.exp(x - x.max(self.axes, keepdims=True))
        return powers * (1 / powers.sum(self.axes, keepdims=True))

    def unscale(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Value:
        return out * (g - (g * out).sum(self.axes, keepdims=True))


@irdl_op_definition
class LogSoftmaxOp(RescalingOp):
    """The logarithm of the softmax along `axes`."""

    name = "pir.log_softmax"

    def rescale(self, b: Builder, x: Value) -> Value:
        shifted = x - x.max(self.axes, keepdims=True)
        # The sum is taken less 1, or a log-probability near 0 would round to 0.
        top = shifted == 0
        rest = b.where(top, 0, b.exp(shifted)).sum(self.axes, keepdims=True)
        return shifted - b.log1p(rest + (top.astype(x.dtype).sum(self.axes, keepdims=True) - 1))

    def unscale(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Value:
        return g - b.exp(out) * g.sum(self.axes, keepdims=True)


@irdl_op_definition
class NormalizeOp(RescalingOp):
    """`(x - mean) / sqrt(variance + epsilon)` along `axes`: the core of layer, batch, instance and group norm."""

    name = "pir.normalize"
    epsilon: Setting[float] = Setting(float, 1e-5)

    def centred_and_scale(self, b: Builder, x: Value) -> tuple[Value, Value]:
        count = b.count(x, self.axes).astype(x.dtype)
        centred = x - x.sum(self.axes, keepdims=True) / count
        variance = (centred * centred).sum(self.axes, keepdims=True) / count
        return centred, 1 / b.sqrt(variance + self.epsilon)

    def rescale(self, b: Builder, x: Value) -> Value:
        centred, scale = self.centred_and_scale(b, x)
        return centred * scale

    def unscale(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Value:
        _, scale = self.centred_and_scale(b, x)
        return scale * (g - g.mean(self.axes, keepdims=True) - out * (g * out).mean(self.axes, keepdims=True))
