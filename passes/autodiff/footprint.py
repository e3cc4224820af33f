"""The bytes and the work of each op, as far as they follow from the shapes of the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import IfOp, WhileOp, is_control, terminator, walk
from pir.dialects.conv import ConvFiltersOp, ConvolutionOp, ConvOp
from pir.dialects.evaluate import evaluate
from pir.dialects.internal import FusedOp, PauseOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.shape import DimOp
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Spec, known
from pir.dialects.types import TensorType, type_of
from pir.errors import PirError

InputShapes = Sequence[tuple[int, ...] | None]
"""The shape of each input, where it is known."""
PRODUCTS_PER_BYTE = 4
"""About how many multiply-adds take as long as moving one byte."""


class Footprint:
    """A size that depends on the data counts as 1, and a loop value as it is on the first trip."""

    def __init__(self, root: Block, inputs: InputShapes) -> None:
        given = zip(root.args, inputs, strict=False)
        self._shapes: dict[SSAValue, tuple[Size, ...]] = {x: shape for x, shape in given if shape is not None}
        self._numbers: dict[SSAValue, np.ndarray] = {}
        self._visit(root)

    def _spec(self, value: SSAValue) -> Spec:
        type_ = type_of(value)
        if isinstance(type_, TensorType) and type_.ranked:
            return Spec(self._shapes.get(value, Spec.of(type_).shape), type_.dtype)
        return Spec((UNKNOWN,), type_.dtype)

    def _count(self, value: SSAValue) -> int:
        return math.prod(filter(known, self._spec(value).shape))

    def bytes(self, value: SSAValue) -> int:
        return self._count(value) * type_of(value).dtype.itemsize

    def inner_bytes(self, op: Op) -> int:
        """About what the regions of an If or a While hold for a time: their three largest results."""
        made = [inner for block in op.blocks if is_control(op) for inner in walk(block)]
        return sum(sorted(self.bytes(v) for inner in made if not isinstance(inner, ViewOp) for v in inner.results)[-3:])

    def work(self, op: Op) -> int:
        """The time that `op` takes, in bytes moved."""
        if isinstance(op, ViewOp):
            return 0
        products = sum(map(self._products, op.members if isinstance(op, FusedOp) else [op]))
        return sum(map(self.bytes, (*op.operands, *op.results))) + products // PRODUCTS_PER_BYTE

    def _products(self, op: Op) -> int:
        if isinstance(op, MatMulOp):
            return self._count(op.result) * math.prod(filter(known, self._spec(op.operands[0]).shape[-1:]))
        if not isinstance(op, ConvolutionOp):
            return 0
        x, y, out = *op.operands[:2], op.result
        features, filters = (
            (out, y) if isinstance(op, ConvOp) else (y, out) if isinstance(op, ConvFiltersOp) else (x, y)
        )
        return self._count(features) * math.prod(filter(known, self._spec(filters).shape[1:]))

    def _inherit(self, targets: Sequence[SSAValue], origins: Sequence[SSAValue]) -> None:
        for target, origin in zip(targets, origins, strict=True):
            if (spec := self._spec(origin)).rank == self._spec(target).rank:
                self._shapes[target] = spec.shape

    def _visit(self, block: Block) -> None:
        for op in ops_of(block):
            if isinstance(op, ConstantOp):
                self._numbers[op.result] = op.array
            elif isinstance(op, UnpinOp):
                self._inherit(op.results, op.operands)
            elif isinstance(op, PauseOp):
                self._inherit(op.results[1:], op.models)
            elif isinstance(op, IfOp):
                for branch in op.blocks:
                    self._visit(branch)
                pairs = zip(*(terminator(branch).operands for branch in op.blocks), strict=True)
                self._inherit(op.results, [max(pair, key=self._count) for pair in pairs])
            elif isinstance(op, WhileOp | FusedOp):
                lead = isinstance(op, WhileOp)
                self._inherit(op.body.args, op.operands[lead:])
                self._visit(op.body)
                self._inherit(op.results, terminator(op.body).operands[lead:])
            elif isinstance(op, TensorOp) and not op.SIZED_BY_DATA:
                try:
                    self._infer(op)
                except PirError:
                    pass  # it fails if it ever runs on these shapes, and the run will say so

    def _infer(self, op: TensorOp) -> None:
        tensors, sizes = op.operands[: op.tensor_count], op.operands[op.tensor_count :]
        numbers = [int(self._numbers[v]) if v in self._numbers else UNKNOWN for v in sizes]
        specs = op.specs(Sizes(), [*map(self._spec, tensors), *numbers])
        self._shapes.update((result, spec.shape) for result, spec in zip(op.results, specs, strict=True))
        if isinstance(op, DimOp) and known(size := self._spec(tensors[0]).shape[op.axis]):
            self._numbers[op.result] = np.array(size)
        elif all(v in self._numbers for v in op.operands) and all(self._count(v) <= 16 for v in op.results):
            if op.foldable(*(arrays := [self._numbers[v] for v in op.operands])):
                self._numbers.update(zip(op.results, evaluate(op, arrays), strict=True))
