"""The ops that start a nest: products and window ops. Each hands its sums to the epilogue, which is the rest of the nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.conv import ConvFiltersOp, ConvolutionOp, ConvOp, ConvTransposeOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import PoolOp
from pir.dialects.quantised import (
    NarrowConvOp,
    NarrowMatMulOp,
)
from pir.dialects.sizes import dense_strides
from pir.dialects.types import F32, F64
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels import dot, windows
from pir.executor.compile.cpu.kernels.nests import Epilogue
from pir.executor.compile.cpu.llvm.code import Int
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.products import large, narrow, small, statements, symmetric, thin, winograd


class Anchored(NamedTuple):
    operands: Sequence[SSAValue]
    shape: Sequence[Int]
    """That of the result."""
    epilogue: Epilogue


Anchor = Callable[[ValueEmitter, Op, Anchored], None]


def _tensors(e: ValueEmitter, given: Anchored) -> list[Tensor]:
    return [e.tensor(value, cell) for cell, value in enumerate(given.operands)]


def pool(e: ValueEmitter, op: PoolOp, given: Anchored) -> None:
    windows.pool(e, op, e.tensor(given.operands[0]), given.shape, given.epilogue)


def matmul(e: ValueEmitter, op: MatMulOp, given: Anchored) -> None:
    (a, b), shape, epilogue = _tensors(e, given), given.shape, given.epilogue
    plain = len(epilogue.nest.ops) == 1 and a.dtype in (F32, F64) and not b.layouts
    out = Tensor(epilogue.streams[0].data, tuple(shape), dense_strides(shape), a.dtype)

    def general() -> None:
        done = symmetric.multiplied(e, a, b, epilogue)
        done = e.f.branch(done, lambda: True, lambda: plain and large.multiplied(e, a, b, out))
        e.f.branch(done, lambda: None, lambda: statements.matmul(e, a, b, shape, epilogue))

    def not_small() -> None:
        if tall := narrow.product(e, op, a, b, shape, epilogue):
            e.f.branch(a.shape[1] <= narrow.TALL, lambda: narrow.multiply(e, tall, epilogue), general)
        else:
            general()

    def not_a_dot() -> None:
        e.f.branch(small.suits(op, a, shape), lambda: small.matmul(e, a, b, shape, epilogue), not_small)

    is_dot = b.literal is None and dot.suits(e, a, b, shape)
    e.inline_or(is_dot, lambda: dot.multiply(e, a, b, epilogue), not_a_dot)


def narrow_matmul(e: ValueEmitter, op: NarrowMatMulOp, given: Anchored) -> None:
    a, b, *_ = _tensors(e, given)
    statements.matmul(e, a, b, given.shape, given.epilogue)


def _dense_conv(
    e: ValueEmitter, op: ConvolutionOp, image: Tensor, filters: Tensor, shape: Sequence[Int], epilogue: Epilogue
) -> None:
    e.f.branch(
        winograd.suits(e, op, image, filters, shape),
        lambda: winograd.convolve(e, op, image, filters, shape, epilogue),
        lambda: statements.conv(e, op, image, filters, shape, epilogue),
    )


def conv(e: ValueEmitter, op: ConvOp, given: Anchored) -> None:
    image, filters = _tensors(e, given)
    if thin.suits(op, image, given.shape):
        thin.convolve(e, op, image, filters, given.shape, given.epilogue)
    elif windows.is_depthwise(op):
        windows.depthwise(e, op, image, filters, given.shape, given.epilogue)
    else:
        _dense_conv(e, op, image, filters, given.shape, given.epilogue)


def narrow_conv(e: ValueEmitter, op: NarrowConvOp, given: Anchored) -> None:
    image, filters, *_ = _tensors(e, given)
    _dense_conv(e, op, image, filters, given.shape, given.epilogue)


def conv_transpose(e: ValueEmitter, op: ConvTransposeOp, given: Anchored) -> None:
    features, filters = _tensors(e, given)
    write = thin.convolve if thin.suits(op, features, given.shape) else statements.conv_transpose
    write(e, op, features, filters, given.shape, given.epilogue)


def conv_filters(e: ValueEmitter, op: ConvFiltersOp, given: Anchored) -> None:
    image, features = _tensors(e, given)
    statements.conv_filters(e, op, image, features, given.shape, given.epilogue)
