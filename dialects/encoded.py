"""Ops on a weight in one of the encodings of `pir.weights.encodings`. Their definitions derive from its row.

The weight is a uint8 tensor whose last axis has the bytes of a row, just as a GGUF file stores them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def

from pir.dialects.base import CompositeOp, Setting
from pir.dialects.bits import BitCastOp
from pir.dialects.gradient import Gradients
from pir.dialects.sizes import Size, Sizes, Spec, known
from pir.dialects.types import F16, F32, I64, AnyTensor, tensor_type
from pir.errors import InputError, VerifyError
from pir.weights.encodings import Encoding, Field, Half, Integers, encoding_named

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder

PIECE = 1 << 20
"""How many weights a product or its gradient decodes at a time, where no kernel reads the blocks."""
SMALL = 1 << 12
"""Up to this many need no loop."""
LEAST_TOP = 1e-36
"""A span whose largest magnitude is below this rounds to zeros, since 127 over it would overflow."""


def rounded_spans(b: Builder, spans: Value) -> Value:
    """Rounds each vector along the last axis to whole multiples of its largest magnitude over 127."""
    top = abs(spans).max(-1, keepdims=True)
    return b.round(spans * b.where(top > LEAST_TOP, 127 / top, 0)) * (top / 127)


class EncodedOp(CompositeOp):
    encoding: Setting[str] = Setting(str)

    @property
    def row(self) -> Encoding:
        try:
            return encoding_named(self.encoding)
        except InputError as error:
            raise VerifyError(error.message) from None

    def depth(self, blocks: Spec) -> int:
        """How many weights a row has."""
        if blocks.dtype != np.uint8 or not blocks.rank:
            raise VerifyError(f"the blocks must be uint8 of rank 1 or more, found {blocks.dtype} of rank {blocks.rank}")
        nbytes = blocks.shape[-1]
        if not known(nbytes) or nbytes % self.row.size:
            raise VerifyError(f"a row of {self.encoding} needs a static size that is a multiple of {self.row.size}")
        return nbytes // self.row.size * self.row.block

    def decoded(self, b: Builder, blocks: Value) -> Value:
        return b.emit(DecodeOp, blocks, encoding=self.encoding)


@irdl_op_definition
class DecodeOp(EncodedOp):
    """The float32 weights that `blocks` holds. Its last axis has the bytes of whole blocks of the `encoding`, such as
    "q4_k"."""

    name = "pir.decode"
    weight_blocks = operand_def(AnyTensor)

    def infer(self, s: Sizes, blocks: Spec) -> Spec:
        return Spec((*blocks.shape[:-1], self.depth(blocks)), F32)

    def expand(self, b: Builder, blocks: Value) -> Value:
        row = self.row
        *lead, nbytes = b.dims(blocks)
        count = nbytes // row.size
        split = blocks.reshape(*lead, count, row.size)

        def by_run(field: Field) -> Value:
            runs = min(field.count, row.runs)
            values = _half(b, split, field) if isinstance(field, Half) else _integers(b, split, field)
            return values.reshape(*lead, count, runs, field.count // runs)

        weights: Value = row.rule(by_run)
        return weights.reshape(*lead, count * row.block)


def _half(b: Builder, blocks: Value, field: Half) -> Value:
    low, high = (blocks[..., field.offset + i].astype(np.uint16) for i in range(2))
    return b.emit(BitCastOp, low | (high << 8), to=F16).astype(F32)


def _integers(b: Builder, blocks: Value, field: Integers) -> Value:
    stored, low = b.constant(0, np.uint8), 0
    for plane in field.planes:
        places, shifts = field.places(plane)
        part = (b.gather(blocks, [places], -1) >> shifts) & ((1 << plane.width) - 1)
        stored = stored | (part << low)
        low += plane.width
    return b.gather(b.constant(field.meanings), [stored.astype(np.int32)])


@irdl_op_definition
class EncodedRowsOp(EncodedOp):
    """`pir.decode` of the rows of the matrix `blocks` that `ids` picks, as `pir.gather` would."""

    name = "pir.encoded_rows"
    weight_blocks = operand_def(AnyTensor)
    ids = operand_def(AnyTensor)
    CHECKS_DATA = True

    def infer(self, s: Sizes, blocks: Spec, ids: Spec) -> Spec:
        if blocks.rank != 2:
            raise VerifyError(f"the blocks must have rank 2, found {blocks.rank}")
        if ids.dtype.kind != "i":
            raise VerifyError(f"indices must be signed integers, found {ids.dtype}")
        return Spec((*ids.shape, self.depth(blocks)), F32)

    def expand(self, b: Builder, blocks: Value, ids: Value) -> Value:
        return self.decoded(b, b.gather(blocks, [ids]))


@irdl_op_definition
class EncodedMatMulOp(EncodedOp):
    """`x @ w.T` in float32, where `w` is `pir.decode` of the matrix `blocks`. With `matrix`, the blocks are a stack, and
    that is a position in it, from 0 up. Unless the op is `exact`, each row of `x` is first cut into spans of 32,
    and each span is rounded to whole multiples of its largest magnitude over 127."""

    name = "pir.encoded_matmul"
    x = operand_def(AnyTensor)
    weight_blocks = operand_def(AnyTensor)
    matrix = opt_operand_def(AnyTensor)
    exact: Setting[bool] = Setting(bool, False)

    @property
    def span(self) -> int:
        """How many neighbours in a row of `x` are rounded with one scale."""
        return math.gcd(self.row.block, 32)

    def infer(self, s: Sizes, x: Spec, blocks: Spec, *matrix: Spec) -> Spec:
        if x.rank < 2 or x.dtype != F32:
            raise VerifyError(f"needs a float32 operand of rank 2 or more, found {x.dtype} of rank {x.rank}")
        if blocks.rank != 2 + len(matrix):
            raise VerifyError(f"the blocks must have rank {2 + len(matrix)}, found {blocks.rank}")
        depth = self.depth(blocks)
        s.same(x.shape[-1], depth, "an operand of shape {} does not suit a weight with {} inputs", x.shape, depth)
        if any(position.rank or position.dtype != I64 for position in matrix):
            raise VerifyError("the position of the matrix must be a tensor<i64>")
        return Spec((*x.shape[:-1], blocks.shape[-2]), F32)

    def can_fail(self) -> bool:
        return self.matrix is not None or super().can_fail()

    def precondition(self, b: Builder, x: Value, blocks: Value, *matrix: Value) -> tuple[int, Value, str] | None:
        if not matrix:
            return None
        return 2, (matrix[0] >= 0) & (matrix[0] < b.dims(blocks)[0]), "the index of a matrix is out of range"

    def operations(self, out: Spec, x: Spec, *weight: Spec) -> Size:
        return 2 * math.prod(out.shape) * x.shape[-1]

    def _picked(self, b: Builder, x: Value, blocks: Value, *matrix: Value) -> Value:
        if (needed := self.precondition(b, x, blocks, *matrix)) is None:
            return blocks
        return blocks[b.check(matrix[0], *needed[1:])]

    def _in_pieces(self, b: Builder, blocks: Value, first: Value, add: Callable[[Value, Value, Value], Value]) -> Value:
        """A loop of `total = add(total, start, stop)` over runs of the weight's rows."""
        count, step = b.dim(blocks, 0), max(1, PIECE // max(1, self.depth(Spec.of(tensor_type(blocks.ssa)))))

        def trip(start: Value, total: Value) -> list[Value]:
            stop = b.minimum(start + step, count)
            return [stop < count, stop, b.narrowed(add(total, start, stop), first.type)]

        return b.loop(count > 0, [b.size_value(0), first], trip)[1]

    def _is_small(self, blocks: Value) -> bool:
        """Any other is decoded inside a loop, even of one trip, so that no pass can decode it long before its use."""
        return blocks.size is not None and blocks.size // self.row.size * self.row.block <= SMALL

    def expand(self, b: Builder, x: Value, *weight: Value) -> Value:
        blocks, lead = self._picked(b, x, *weight), b.dims(x)[:-1]
        depth = self.depth(Spec.of(tensor_type(blocks.ssa)))
        x = b.refine(x, [*x.shape[:-1], depth])
        if not self.exact:
            x = rounded_spans(b, x.reshape(*lead, depth // self.span, self.span)).reshape(*lead, depth)
        if self._is_small(blocks):
            return x @ self.decoded(b, blocks).mT

        def add(out: Value, start: Value, stop: Value) -> Value:
            return b.update(out, (..., slice(start, stop)), x @ self.decoded(b, blocks[start:stop]).mT)

        return self._in_pieces(b, blocks, b.full([*lead, b.dims(blocks)[0]], 0, F32), add)

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value, *weight: Value) -> Gradients:
        """Rounding counts as the identity, so that layers before an encoded one can be trained. The weight's rows are
        looked up, which a device can do in the layout that the product reads."""
        blocks = self._picked(b, x, *weight)

        def rows(ids: Value) -> Value:
            return b.emit(EncodedRowsOp, blocks, ids, encoding=self.encoding)

        def add(total: Value, start: Value, stop: Value) -> Value:
            return total + g[..., start:stop] @ rows(b.arange(stop - start) + start)

        if self._is_small(blocks):
            return [g @ rows(b.arange(b.dims(blocks)[0]))]
        return [self._in_pieces(b, blocks, b.zeros_like(x), add)]
