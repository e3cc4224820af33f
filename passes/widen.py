"""Lets products read 16-bit floats and bytes where they lie, so that no weight is ever whole in float32.

    %wide = pir.cast %w {to = f32}
    %y = pir.matmul %x, %wide
becomes
    %y = pir.widening_matmul %x, %w

A product of two 16-bit operands sums in float32 in any case, so it becomes the same, between two casts. One of narrow
integers wraps around, so where it has no kernel it is the low bits of one in int32. Attention likewise reads 16-bit
keys and values, such as those of a cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from pir.base.dtypes import is_half
from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.conv import ConvolutionOp, ConvOp
from pir.dialects.elementwise import CastOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.quantised import WideningConvOp, WideningMatMulOp
from pir.dialects.types import F32, I32, type_of
from pir.passes.base import DevicePass

HALVES = ("float16", "bfloat16")
NARROW = (*HALVES, "int8", "uint8")
WIDENING: dict[type[Op], type[Op]] = {MatMulOp: WideningMatMulOp, ConvOp: WideningConvOp}


class WidenPass(DevicePass):
    """Lets products widen a 16-bit float or 8-bit integer factor as they read it."""

    name = "pir-widen"

    def run(self, module: Module) -> None:
        WidenInProduct(module, self.has_kernel or (lambda op: True)).apply(module.op)
        WidenInAttention(module).apply(module.op)


class WidenInProduct(BuilderPattern):
    def __init__(self, module: Module, has_kernel: Callable[[Op], bool]) -> None:
        super().__init__(module)
        self.has_kernel = has_kernel

    def matches(self, op: Op) -> bool:
        if not isinstance(op, MatMulOp | ConvolutionOp):
            return False
        if is_half(type_of(op.result).dtype) or _is_of_narrow_integers(op):
            return not self.has_kernel(op)
        return _cast_from(op.operands[1]) in NARROW and type_of(op.result).dtype == F32 and type(op) in WIDENING

    def rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        (x, y, *sizes), dtype = b.wrap(op.operands), type_of(op.result).dtype
        if _is_of_narrow_integers(op):
            exact = self._supported(b, MatMulOp, op, [x.astype(I32), y.astype(I32)])
            return None if exact is None else [exact.astype(dtype)]
        x, product = x.astype(F32), None
        if kind := WIDENING.get(type(op)):
            product = self._supported(b, kind, op, [x, _before_cast(b, y)])
        if product is None and dtype != F32:
            product = self._supported(b, type(op), op, [x, y.astype(F32), *sizes])
        return None if product is None else [product.astype(dtype)]

    def _supported(self, b: Builder, kind: type[Op], old: Op, operands: Sequence[Value]) -> Value | None:
        (product,) = b.insert(new := kind.make([x.ssa for x in operands], old.settings, old.place))
        return product if self.has_kernel(new) else None


class WidenInAttention(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if not (isinstance(op, AttentionOp) and type_of(op.q).dtype == type_of(op.k).dtype == F32):
            return False
        return _cast_from(op.k) == _cast_from(op.v) and _cast_from(op.k) in HALVES

    def rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        q, k, v, *rest = b.wrap(op.operands)
        return [b.emit(AttentionOp, q, _before_cast(b, k), _before_cast(b, v), *rest, **op.settings)]


def _cast_from(x: SSAValue) -> str | None:
    """The name of the dtype that `x`, or what it views, was cast from."""
    source = x.owner
    while isinstance(source, ViewOp):
        source = source.operands[0].owner
    return type_of(source.operands[0]).dtype.name if isinstance(source, CastOp) else None


def _is_of_narrow_integers(op: Op) -> bool:
    dtype = type_of(op.result).dtype
    return isinstance(op, MatMulOp) and dtype.kind in "iu" and dtype.itemsize < I32.itemsize


def _before_cast(b: Builder, x: Value) -> Value:
    """The same views, of what was cast."""
    if x.dtype != F32:
        return x
    if isinstance(op := x.op, ViewOp):
        return b.emit(type(op), _before_cast(b, x.source(0)), *b.wrap(op.operands[1:]), **op.settings)
    return x.source(0)
