"""Ops that the compiler makes for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xdsl.ir import Block, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    IsolatedFromAbove,
    MemoryWriteEffect,
    NoMemoryEffect,
    Pure,
)

from pir.dialects.base import CompositeOp, Ints, Op, Setting, TensorOp, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import RegionOp, terminator
from pir.dialects.elementwise import UnaryOp
from pir.dialects.kernel import Array, Kernel, Scalar
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.slicing import joined_spec
from pir.dialects.types import SIZE, AnyTensor, AnyValue, Type, accepts, tensor_type, type_of
from pir.errors import PirError, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value


@irdl_op_definition
class CopyOp(UnaryOp):
    """The operand, in storage of its own."""

    name = "pir.copy"
    INTERNAL = True
    KINDS = "biuf"
    REUSES = slice(0)

    def compute(self, k: Kernel, out: Array, x: Array) -> None:
        k.xp.copyto(out, x)

    def scalar(self, s: Scalar[Any], x: Any) -> Any:
        return x


@irdl_op_definition
class InterleaveOp(CompositeOp):
    """`x` and `y`, stacked along a new last axis. It ends a fused group, whose kernel then stores both in their places."""

    name = "pir.interleave"
    x = operand_def(AnyTensor)
    y = operand_def(AnyTensor)
    INTERNAL = True

    def infer(self, s: Sizes, x: Spec, y: Spec) -> Spec:
        return joined_spec(s, [Spec((*part.shape, 1), part.dtype) for part in (x, y)], x.rank)

    def expand(self, b: Builder, x: Value, y: Value) -> Value:
        return b.stack([x, y], -1)


@irdl_op_definition
class UnpinOp(Op):
    """The operand; or a copy, if it is a small view that would keep a large buffer alive."""

    name = "pir.unpin"
    x = operand_def(AnyTensor)
    res = result_def(AnyTensor)
    traits = traits_def(Pure())
    INTERNAL = True

    def types(self) -> Sequence[Type]:
        return [tensor_type(self.operands[0])]


class TransferOp(Op):
    x = operand_def(AnyTensor)
    res = result_def(AnyTensor)
    traits = traits_def(NoMemoryEffect())
    INTERNAL = True

    def types(self) -> Sequence[Type]:
        return [tensor_type(self.operands[0])]


@irdl_op_definition
class ToHostOp(TransferOp):
    """A copy on the host. It waits for the GPU."""

    name = "pir.to_host"


@irdl_op_definition
class ToDeviceOp(TransferOp):
    """A copy on the GPU."""

    name = "pir.to_device"


def infer_ops(s: Sizes, ops: Sequence[Op], specs: dict[SSAValue, Any]) -> None:
    """Runs the shape rules of a kernel's `ops`, adding to `specs`, which has the inputs. Errors name their op."""
    for op in ops:
        if isinstance(op, ConstantOp):
            specs[op.result] = Spec.of(op.type)
            continue
        assert isinstance(op, TensorOp)
        count = op.tensor_count
        operands = [specs[value] for value in op.operands[:count]] + op.static_operands()[count:]
        s.op = op
        try:
            specs.update(zip(op.results, op.specs(s, operands), strict=True))
        except PirError as error:
            raise VerifyError(f"{op.name}: {error.message}", op.place) from None


@irdl_op_definition
class FusedOp(RegionOp, TensorOp):
    """Ops that run as one kernel. The region takes the operands as its arguments, and uses nothing else from outside."""

    name = "pir.fused"
    inputs = var_operand_def(AnyTensor)
    res = var_result_def(AnyTensor)  # type: ignore[assignment]
    region = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())
    INTERNAL = True

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def members(self) -> list[Op]:
        return ops_of(self.body)[:-1]

    @property
    def outputs(self) -> Sequence[SSAValue]:
        return terminator(self.body).operands

    def types(self) -> Sequence[Type]:
        inner, outer = [*map(type_of, self.body.args)], [*map(type_of, self.operands)]
        if len(inner) != len(outer) or not all(map(accepts, inner, outer)):
            raise VerifyError("its region must take the operands as its arguments")
        return [type_of(value) for value in self.ending(self.body, "the region").operands]

    def infer(self, s: Sizes, *operands: Spec) -> list[Spec]:
        specs: dict[SSAValue, Any] = dict(zip(self.body.args, operands, strict=True))
        infer_ops(s, self.members, specs)
        return [specs[value] for value in self.outputs]


@irdl_op_definition
class PauseOp(Op):
    """Stands between a forward and a backward pass: the run hands over its operands, and waits for their gradients.

    The first result is a 0 for the program to return, so that the op stays. The others are the gradients of the
    operands at the places `wanted`, and have their shapes.
    """

    name = "pir.pause"
    values = var_operand_def(AnyValue)
    res = var_result_def(AnyValue)
    traits = traits_def(MemoryWriteEffect())
    wanted: Setting[Ints] = Setting(Ints)
    INTERNAL = BARRIER = EFFECT = True

    @property
    def models(self) -> list[SSAValue]:
        """For each result after the first, the operand whose shape it has."""
        return [self.operands[i] for i in self.wanted]

    def types(self) -> Sequence[Type]:
        if not all(0 <= i < len(self.operands) for i in self.wanted):
            raise VerifyError(f"it has {len(self.operands)} operands, but wants {list(self.wanted)}")
        return [SIZE, *map(type_of, self.models)]
