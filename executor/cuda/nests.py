"""Kernels for fused ops, and for lone elementwise ops and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.constant import ConstantOp
from pir.dialects.conv import ConvOp
from pir.dialects.encoded import EncodedMatMulOp
from pir.dialects.quantised import BlockMatMulOp, NarrowConvOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.sizes import Sizes
from pir.dialects.types import tensor_type
from pir.executor.compile.nest import Nest
from pir.executor.cuda.blocks import block_matmul, encoded_matmul
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import ZERO, Layout
from pir.executor.cuda.matmul import Epilogue, matmul
from pir.executor.cuda.moves import padding
from pir.executor.cuda.scalars import Term
from pir.executor.cuda.source import Code
from pir.executor.cuda.windows import conv


def record_product(calls: CallList, op: Op, epilogue: Epilogue, *factors: Layout) -> None:
    if isinstance(op, ConvOp | NarrowConvOp):
        conv(calls, op, epilogue, *factors)
    elif isinstance(op, BlockMatMulOp):
        block_matmul(calls, op, epilogue, *factors)
    elif isinstance(op, EncodedMatMulOp):
        encoded_matmul(calls, op, epilogue, *factors)
    else:
        matmul(calls, epilogue, *factors)


class NestKernel:
    """The kernel's operands are the nest's outputs, and then the inputs that its loops read."""

    def __init__(self, op: Op) -> None:
        nest = self.nest = Nest(op)
        self.inputs = [value for value in nest.inputs if value in nest.arguments]
        self.position = {value: len(nest.outputs) + i for i, value in enumerate(self.inputs)}
        self.reduces = any(nest.reductions)
        self.is_elementwise = not (self.reduces or nest.anchor or nest.pad)
        self.kept = [axis for axis in range(nest.rank) if axis not in nest.axes]

    def __call__(self, calls: CallList, outs: Sequence[Layout], operands: Sequence[Layout]) -> None:
        nest, given = self.nest, dict(zip(self.nest.arguments, operands, strict=True))
        inputs = [given[value] for value in self.inputs]
        if nest.anchor:
            domain = outs[0].shape
            epilogue = Epilogue(self.write_epilogue, [*outs, *(x.broadcast(domain) for x in inputs)], len(outs))
            factors = (given[v] if v in given else spelled_out(v) for v in nest.anchor.operands)
            record_product(calls, nest.anchor, epilogue, *factors)
        elif nest.pad:
            widths = nest.pad.static_operands()[2:]
            borders = zip(outs[0].shape, widths[::2], widths[1::2], strict=True)
            shifted, limits = padding([size - before - after for size, before, after in borders], widths, inputs)
            calls.launch(self.write_padded, (), [*outs, *shifted], outs[0].shape, numbers=limits)
        elif self.reduces:
            domain = nest.domain(nest.specs(Sizes(), [x.spec for x in operands]))
            aligned = [
                x.stepping(nest.aligned_output(v, x.strides, 0)) for v, x in zip(nest.outputs, outs, strict=True)
            ]
            order = [*self.kept, *nest.axes]
            walks = [x.stepping([x.strides[a] for a in order]) for x in aligned + [x.broadcast(domain) for x in inputs]]
            calls.launch(self.write_sweeps, (), walks, [domain[a] for a in self.kept], [domain[a] for a in nest.axes])
        else:
            calls.launch(self.write_elements, (), [*outs, *(x.broadcast(outs[0].shape) for x in inputs)], outs[0].shape)

    def compute(self, code: Code, values: Sequence[SSAValue], known: dict[SSAValue, Any]) -> None:
        for value in self.nest.needs(values, known):
            loaded = value in self.position
            known[value] = code.load(self.position[value]) if loaded else self.nest.scalar(code, value, known)

    def store(self, code: Code, values: Sequence[SSAValue], known: dict[SSAValue, Any]) -> None:
        self.compute(code, values, known)
        for value in values:
            code.store(self.nest.outputs.index(value), known[value])

    def write_elements(self, code: Code) -> None:
        self.store(code, self.nest.outputs, {})

    def write_epilogue(self, code: Code, product: Term) -> None:
        assert self.nest.anchor
        self.store(code, self.nest.outputs, {self.nest.anchor.result: product})

    def write_padded(self, code: Code) -> None:
        assert self.nest.pad and isinstance(fill := self.nest.pad.operands[1].owner, ConstantOp)
        with code.block(f"if ({code.inside(1 + len(self.inputs), self.nest.rank)})"):
            self.write_elements(code)
        with code.block("else"):
            code.store(0, code.constant(fill.array.item(), fill.type.dtype))

    def write_sweeps(self, code: Code) -> None:
        nest = self.nest
        code.in_order = nest.in_order
        known: dict[SSAValue, Any] = {}
        for number, reductions in enumerate(nest.reductions):
            stored = nest.full_outputs if number == nest.passes - 1 else []
            wanted = [op.operands[0] for op in reductions]
            self.compute(code, [value for value in nest.needs(wanted + stored, known) if nest.is_row(value)], known)
            totals = [_total(code, op) for op in reductions]
            with code.sweep([total for total, _ in totals], unroll=1 if stored or len(nest.ops) > 16 else 4):
                here = dict(known)
                self.compute(code, wanted + stored, here)
                for value, (total, _) in zip(wanted, totals, strict=True):
                    code.accumulate(total, here[value].text)
                self.store(code, stored, here)
            for op, (_, result) in zip(reductions, totals, strict=True):
                known[op.result] = code.cast(result, tensor_type(op.result).dtype)
        with code.once():
            self.store(code, nest.row_outputs, known)


def _total(code: Code, op: ReduceOp) -> Any:
    dtype = tensor_type(op.result).dtype
    return code.running(op.COMBINE, op.identity(dtype), dtype)


def spelled_out(value: SSAValue) -> Layout:
    """A constant of one element, as a number in the text of the kernel or in its arguments."""
    assert isinstance(value.owner, ConstantOp)
    array = value.owner.array
    bits = int.from_bytes(array.tobytes(), "little", signed=True)
    return Layout(ZERO, bits, array.shape, (0,) * array.ndim, array.dtype, True)
