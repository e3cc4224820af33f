"""The native code for each instruction that is not control flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from pir.base.ownership import pins
from pir.dialects import array
from pir.dialects.base import Op, TensorOp, ViewOp, static_size
from pir.dialects.conv import ConvFiltersOp, ConvOp, ConvTransposeOp
from pir.dialects.factorisation import CholeskyOp, SolveOp, SolveTriangularOp
from pir.dialects.fourier import FourierOp
from pir.dialects.index import GatherOp, NonZeroOp, ScatterOp
from pir.dialects.internal import UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import PoolOp
from pir.dialects.quantised import (
    MATMULS,
    BlockMatMulOp,
    NarrowConvOp,
    NarrowMatMulOp,
)
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.shape import DimOp, IotaOp, ReshapeOp
from pir.dialects.sizes import Spec, dense_strides, is_
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.dialects.sorting import SortingOp, SuppressOp
from pir.dialects.types import F32, F64, tensor_type
from pir.errors import VerifyError
from pir.executor.abi import WORD, Header
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor, channels_last, row_major
from pir.executor.compile.cpu.kernels import fourier, indexing, moves, sorting, systems, windows
from pir.executor.compile.cpu.kernels.nests import Epilogue, preferred_order, run_nest, stream_of
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.ops import arrays
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register
from pir.executor.compile.cpu.products import blocks, large, panels, small, statements, thin
from pir.executor.compile.cpu.support import run, system
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.nest import Nest
from pir.passes.analysis.inplace import before_updates, grows


class OpEmitter(ValueEmitter):
    def emit(self, instruction: OpInstruction, write: Callable[..., Sequence[Operand]]) -> None:
        """`write` is one of the methods below, which `table.KERNELS` names."""
        self._taken.clear()
        try:
            results = write(self, instruction.op, instruction)
        except VerifyError as error:  # a check that is sure to fail, but that no run may ever reach
            self.fail_if(True, "{}", [error.message.removeprefix(f"{self.op.name}: ")])
            results = [self._unreachable(value) for value in instruction.outputs]
        for value, x in zip(instruction.outputs, results, strict=True):
            self.define(value, x)
        self.forget(instruction.releases)
        self.poll_if_due()

    def _unreachable(self, value: SSAValue) -> Tensor:
        type_ = tensor_type(value)
        shape = self.canonical(value, [0] * len(type_.shape))
        return Tensor(self.borrowed, shape, dense_strides(shape), type_.dtype)

    def nest(self, op: Op, instruction: OpInstruction) -> Sequence[Operand]:
        """An op that is fused, elementwise, a reduction, a product or a window op."""
        nest = Nest(op)
        operands = dict(zip(nest.arguments, instruction.inputs, strict=True))
        specs: dict[SSAValue, Spec]
        if nest.anchor is op:
            assert isinstance(op, TensorOp)
            specs = {op.result: self.result_spec(op)}
        else:
            specs = nest.specs(self, [self.spec(value) for value in instruction.inputs])
        self.op = op
        inputs = [self.get(operands[value]) for value in nest.inputs]
        if not nest.anchor and not nest.pad and all(map(in_register, (*instruction.inputs, *instruction.outputs))):
            return self._in_registers(nest, inputs)
        final = [nest.pad.result] if nest.pad else nest.outputs
        for inner, outer in zip(final, instruction.outputs, strict=True):
            specs[inner] = Spec(self.canonical(outer, specs[inner].shape), specs[inner].dtype)
        self.require_size(domain := nest.domain(specs), 1)
        if nest.anchor is None or isinstance(nest.anchor, (*MATMULS, BlockMatMulOp, ConvFiltersOp)):
            order = row_major(nest.rank) if nest.anchor else preferred_order(nest, inputs, domain)
        else:
            order = channels_last(nest.rank)
        results = [
            self.output(instruction, index, specs[value], None if nest.is_row(value) else order)
            for index, value in enumerate(final)
        ]
        if isinstance(nest.anchor, TensorOp):
            streams = [
                stream_of(self, x, domain) for x in (*inputs, *(dataclasses.replace(x, shape=domain) for x in results))
            ]
            self._anchored(
                nest.anchor,
                [operands.get(value, value) for value in nest.anchor.operands[: nest.anchor.tensor_count]],
                domain,
                Epilogue(nest, streams),
            )
        elif nest.pad:
            fill, *widths = (
                self.get(value) if i == 0 else static_size(value) for i, value in enumerate(nest.pad.operands[1:])
            )
            assert isinstance(fill, Val)
            run_nest(self, nest, domain, inputs, [moves.inside(self, results[0], domain, fill, widths[::2])])
        else:
            run_nest(self, nest, domain, inputs, results)
        return results

    def _in_registers(self, nest: Nest, inputs: Sequence[Any]) -> list[Val]:
        s, known_ = Lanes(self.f), dict(zip(nest.inputs, inputs, strict=True))
        for op in nest.ops:
            known_[op.result] = (
                known_[op.operands[0]] if isinstance(op, ReduceOp) else nest.scalar(s, op.result, known_)
            )
        return [known_[value] for value in nest.outputs]

    def _anchored(self, op: Op, operands: Sequence[SSAValue], shape: Sequence[Int], epilogue: Epilogue) -> None:
        if isinstance(op, PoolOp):
            return windows.pool(self, op, self.tensor(operands[0]), shape, epilogue)
        a, b, *rest = (self.tensor(value, cell) for cell, value in enumerate(operands))
        if isinstance(op, BlockMatMulOp):
            blocks.block_matmul(self, op, [a, b, *rest], self.elements(operands[-1]), shape, epilogue)
        elif isinstance(op, NarrowConvOp):
            statements.conv(self, op, a, b, shape, epilogue)
        elif isinstance(op, NarrowMatMulOp):
            statements.matmul(self, a, b, shape, epilogue)
        elif isinstance(op, MatMulOp):
            plain = len(epilogue.nest.ops) == 1 and a.dtype in (F32, F64) and b.literal not in self.shared.packed
            out = Tensor(epilogue.streams[0].data, tuple(shape), dense_strides(shape), a.dtype)

            def not_small() -> None:
                done = plain and large.multiplied(self, a, b, out)
                self.f.branch(done, lambda: None, lambda: statements.matmul(self, a, b, shape, epilogue))

            self.f.branch(small.suits(op, a, shape), lambda: small.matmul(self, a, b, shape, epilogue), not_small)
        elif isinstance(op, ConvOp | ConvTransposeOp) and thin.suits(op, a, shape):
            thin.convolve(self, op, a, b, shape, epilogue)
        elif isinstance(op, ConvOp):
            (windows.depthwise if windows.is_depthwise(op) else statements.conv)(self, op, a, b, shape, epilogue)
        elif isinstance(op, ConvTransposeOp):
            statements.conv_transpose(self, op, a, b, shape, epilogue)
        else:
            assert isinstance(op, ConvFiltersOp)
            statements.conv_filters(self, op, a, b, shape, epilogue)

    def view(self, op: ViewOp, instruction: OpInstruction) -> Sequence[Operand]:
        spec, source = self.result_spec(op), op.operands[0]
        sizes = [self.size(value) for value in op.operands[1:]]
        x = self.reference(source, instruction.releases)
        if isinstance(x, Val):
            if in_register(op.result):
                return [x]
            x = self.boxed(x, op.result)
        found = op.restride(self, x.spec, x.strides, spec, *sizes)
        if found is None and len(x.shape) == spec.rank and any(grows(use.operation) for use in op.result.uses):
            return [moves.reshaped_if_need_be(self, x, spec.shape, op.result)]
        if isinstance(op, ReshapeOp) and (found is None or x.is_row_major() is True):
            if x.is_row_major() is False and x.owner is None:
                x = moves.copied(self, x, op.result)
            found, x = (0, dense_strides(spec.shape)), moves.row_major(self, x, op.result)
        assert found is not None
        return [x.view(found[0], spec.shape, found[1])]

    def unpin(self, op: UnpinOp, instruction: OpInstruction) -> Sequence[Operand]:
        x = self.reference(op.operands[0], instruction.releases)
        if isinstance(x, Val) or x.owner is None:
            return [x]
        nbytes, size = self.product([*x.shape, x.dtype.itemsize]), x.owner.record(Header).size
        return [moves.copy_unless(self, pins(size, nbytes) == 0, x, op.result)]

    def dim(self, op: DimOp, instruction: OpInstruction) -> Sequence[Operand]:
        return [self.f.value(self.spec(op.operands[0]).shape[op.axis])]

    def iota(self, op: IotaOp, instruction: OpInstruction) -> Sequence[Operand]:
        indexing.iota(self, out := self.output(instruction, 0, self.result_spec(op)))
        return [out]

    def nonzero(self, op: NonZeroOp, instruction: OpInstruction) -> Sequence[Operand]:
        out = self.output(instruction, 0, self.result_spec(op))
        indexing.nonzero(self, self.tensor(op.operands[0]), out)
        return [out]

    def entropy(self, op: Op, instruction: OpInstruction) -> Sequence[Operand]:
        word = self.cell("entropy", WORD)
        self.fail_if(system.entropy(self.f, word) == 0, "the system gives no random bytes")
        return [word[0]]

    def concat(self, op: ConcatOp, instruction: OpInstruction) -> Sequence[Operand]:
        spec, parts = self.result_spec(op), [self.get(value) for value in op.operands]
        if instruction.grows:
            return [moves.grown(self, spec, parts, op.axis, op.result)]
        order = (
            parts[0].likely_order()
            if isinstance(parts[0], Tensor) and not any(is_(n, 1) for n in parts[0].shape[1:])
            else None
        )
        moves.join(self, out := self.output(instruction, 0, spec, order), parts, op.axis)
        return [out]

    def pad(self, op: PadOp, instruction: OpInstruction) -> Sequence[Operand]:
        x, fill = self.tensor(op.operands[0]), self.get(op.operands[1])
        assert isinstance(fill, Val)
        out = self.output(instruction, 0, self.result_spec(op), x.likely_order())
        moves.padded(self, out, x, fill, [self.size(value) for value in op.operands[2::2]])
        return [out]

    def _updated(self, op: TensorOp, instruction: OpInstruction) -> Tensor:
        """The first operand, in memory that may be written."""
        x, spec = self.get(source := op.operands[0]), self.result_spec(op)
        if instruction.overwrites:
            assert isinstance(x, Tensor)
            return self.retain(x)
        order = x.dense_order() if isinstance(x, Tensor) else None
        may_have_grown = isinstance(before_updates(source).owner, ConcatOp) and source in instruction.reuses[0]
        if may_have_grown and order is None and isinstance(x, Tensor) and x.owner is not None:
            self.reference(source, instruction.releases)  # it keeps its strides, and so its room to spare
            return moves.copy_unless(self, x.owner.record(Header).count == 1, x, op.result)
        return self.output(instruction, 0, spec, order, fill=x)

    def _journal(self, target: Tensor, indices: Sequence[Tensor] = ()) -> None:
        """Lets the run's journal keep `target[indices]`."""
        number = self.show([(x, x.dtype, 0) for x in (target, *indices)])
        self.fail_if(run.overwriting(self.f, self.context, number) == 0)

    def set_slice(self, op: SetSliceOp, instruction: OpInstruction) -> Sequence[Operand]:
        out, bounds = self._updated(op, instruction), [self.size(value) for value in op.operands[2:]]
        offset, strides = op.part_strides(self, out.spec, out.strides, bounds)
        part = out.view(offset, op.part(self, out.spec, bounds)[1], strides)
        if instruction.overwrites:
            self._journal(part)
        moves.copy(self, part, self.get(op.operands[1]))
        return [out]

    def gather(self, op: GatherOp, instruction: OpInstruction) -> Sequence[Operand]:
        spec, x, indices = self.result_spec(op), self.tensor(op.operands[0]), [*map(self.get, op.operands[1:])]
        if len(indices) == 1 and len(x.shape) > 2 and not x.literal and op.result not in self.shared.returned:
            # The result keeps the layout, so resizing a channels-last image moves whole pixels.
            order, extra = x.likely_order(), spec.rank - len(x.shape)
            stands_for = {axis: [axis + extra * (axis > op.axis)] for axis in order}
            stands_for[op.axis] = [*range(op.axis, op.axis + extra + 1)]
            kept = tuple(new for axis in order for new in stands_for[axis])
            x, picked = x.transposed(order), (out := self.output(instruction, 0, spec, kept)).transposed(kept)
            indexing.gather_or_scatter(self, op, order.index(op.axis), x, picked, indices, picked.shape)
            return [out]
        picked = out = self.output(instruction, 0, spec)
        if layout := self.shared.rows_in_panels.get(x.literal.source) if x.literal else None:
            x, picked = panels.rows_of(self, x, layout, out)
        indexing.gather_or_scatter(self, op, op.axis, x, picked, indices, picked.shape, layout)
        return [out]

    def scatter(self, op: ScatterOp, instruction: OpInstruction) -> Sequence[Operand]:
        out, (_, updates, *indices) = self._updated(op, instruction), op.operands
        shape = op.picked_shape(self, out.spec, [*map(self.spec, indices)])
        if instruction.overwrites:
            turned = [(*axes[op.axis :], *axes[: op.axis]) for axes in (out.shape, out.strides)]
            self._journal(out.view(0, *turned), [self.tensor(value, cell) for cell, value in enumerate(indices)])
        indexing.gather_or_scatter(self, op, op.axis, out, self.get(updates), [*map(self.get, indices)], shape)
        return [out]

    def along_axis(self, op: ArgExtremeOp | CumSumOp, instruction: OpInstruction) -> Sequence[Operand]:
        out = self.output(instruction, 0, self.result_spec(op))
        indexing.along_axis(self, op, self.tensor(op.operands[0]), out)
        return [out]

    def argsort(self, op: SortingOp, instruction: OpInstruction) -> Sequence[Operand]:
        out, start = self.output(instruction, 0, self.result_spec(op)), next(map(self.size, op.operands[1:]), 0)
        sorting.argsort(self, op, self.tensor(op.x), out, start)
        return [out]

    def suppress(self, op: SuppressOp, instruction: OpInstruction) -> Sequence[Operand]:
        out, overlap = self.output(instruction, 0, self.result_spec(op)), self.get(op.overlap)
        assert isinstance(overlap, Val)
        sorting.suppress(self, self.tensor(op.low), self.tensor(op.high), overlap, self.size(op.limit), out)
        return [out]

    def dft(self, op: FourierOp, instruction: OpInstruction) -> Sequence[Operand]:
        out = self.output(instruction, 0, self.result_spec(op))
        fourier.transform(self, op, self.tensor(op.x), out)
        return [out]

    def cholesky(self, op: CholeskyOp, instruction: OpInstruction) -> Sequence[Operand]:
        systems.cholesky(self, out := self.output(instruction, 0, self.result_spec(op), fill=self.get(op.a)))
        return [out]

    def solve(self, op: SolveOp, instruction: OpInstruction) -> Sequence[Operand]:
        out = self.output(instruction, 0, self.result_spec(op))
        systems.solve(self, self.tensor(op.a), self.tensor(op.y, cell=1), out)
        return [out]

    def solve_triangular(self, op: SolveTriangularOp, instruction: OpInstruction) -> Sequence[Operand]:
        out = self.output(instruction, 0, self.result_spec(op), fill=self.get(op.y))
        systems.solve_triangular(self, op, self.tensor(op.a), out)
        return [out]

    def tensor_array(self, op: array.ArrayOp, instruction: OpInstruction) -> Sequence[Operand]:
        if isinstance(op, array.ArrayCreateOp):
            return [arrays.create(self, op.result)]
        changes = isinstance(op, array.ArrayEditOp)
        position = next(map(self.size, op.operands[1 + isinstance(op, array.ArrayAddOp) :]), None)
        items = self.reference(op.operands[0], instruction.releases) if changes else self.get(op.operands[0])
        assert isinstance(items, Val)
        if isinstance(op, array.ArrayLengthOp):
            return [arrays.length(items)]
        if isinstance(op, array.ArrayReadOp):
            return [arrays.read(self, items, position, op.array_type.element)]
        if isinstance(op, array.ArrayJoinOp):
            return [arrays.join(self, op, items)]
        if isinstance(op, array.ArrayPopOp):
            return arrays.pop(self, items, -1 if position is None else position, op.result)
        source = op.operands[1]
        x = self.reference(source, instruction.releases)
        if tensor_type(source).shape:
            x = moves.row_major(self, self.boxed(x, source), source)
        return [arrays.put(self, items, x, position, isinstance(op, array.ArrayInsertOp), op.result)]
