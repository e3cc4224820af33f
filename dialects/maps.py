"""A loop whose trips, its lanes, know nothing of each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, region_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import IsolatedFromAbove, NoMemoryEffect

from pir.dialects.base import Setting, static_size
from pir.dialects.control import RegionOp, terminator, walk
from pir.dialects.sizes import known
from pir.dialects.types import SIZE, AnyTensor, AnyValue, TensorType, Type, accepts, type_of
from pir.errors import VerifyError

UNEQUAL_LANES = "the lanes of this map give results of different shapes, which cannot be stacked"


@irdl_op_definition
class MapOp(RegionOp):
    """Runs its body for each lane from 0 to `count` - 1, and stacks what that yields along a new first axis.

    The body takes the lane's number and the other operands. It uses nothing else from outside, and has no effect.
    """

    name = "pir.map"
    count = operand_def(AnyTensor)
    shared = var_operand_def(AnyValue)
    res = var_result_def(AnyTensor)
    region = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoMemoryEffect())
    settled: Setting[bool] = Setting(bool, False)
    """The compiler has made it for lanes that are to run as they are. The text leaves this out."""

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def outputs(self) -> Sequence[SSAValue]:
        """What one lane gives."""
        return terminator(self.body).operands

    def types(self) -> Sequence[Type]:
        count, end = static_size(self.operands[0]), self.ending(self.body, "the body")
        inner, outer = [*map(type_of, self.body.args)], [*map(type_of, self.operands)]
        if len(inner) != len(outer) or inner[0] != SIZE or not all(map(accepts, inner, outer)):
            raise VerifyError("its region must take the lane's number, and then the other operands")
        if known(count) and count < 0:
            raise VerifyError(f"the number of lanes is {count}")
        for op in walk(self.body):
            if op.EFFECT:
                raise VerifyError(f"{op.name} has an effect, and cannot stand in it; use a pir.while", op.place)
        types = []
        for type_ in map(type_of, end.operands):
            if not (isinstance(type_, TensorType) and type_.ranked):
                raise VerifyError(f"a lane must yield tensors of known rank, found {type_}", end.place)
            types.append(TensorType(type_.dtype, [count if known(count) else None, *type_.shape]))
        return types


def maps_under(block: Block) -> list[MapOp]:
    """The outermost ones."""
    return [op for op in walk(block) if isinstance(op, MapOp)]


def maps_around(op: Operation) -> Iterator[MapOp]:
    parent = op.parent_op()
    while parent is not None:
        if isinstance(parent, MapOp):
            yield parent
        parent = parent.parent_op()
