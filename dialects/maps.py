"""A loop whose trips, its lanes, know nothing of each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, region_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import IsolatedFromAbove, MemoryWriteEffect, NoMemoryEffect

from pir.dialects.base import Ints, Setting, ViewOp, static_size
from pir.dialects.calls import CallOp
from pir.dialects.control import RegionOp, terminator, walk
from pir.dialects.kernel import Array, Kernel
from pir.dialects.settings import Strings
from pir.dialects.sizes import Size, Sizes, Spec, known
from pir.dialects.types import SIZE, AnyTensor, AnyValue, TensorType, Type, accepts, type_of
from pir.errors import Place, VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient import Gradients
    from pir.dialects.gradient_builder import GradientBuilder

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
    settled: Setting[str] = Setting(str, "")
    """If the compiler has made it for lanes that are to run as they are: why, for a profile."""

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


@irdl_op_definition
class LaneOp(ViewOp):
    """The operand, which is the counter of a loop. It asks that threads share the trips, if those are independent."""

    name = "pir.lane"
    x = operand_def(AnyTensor)
    kind: Setting[str] = Setting(str, "prange")
    reasons: Setting[Strings] = Setting(Strings, ())
    """For a profile: why it has no other form."""
    BARRIER = True

    def infer(self, s: Sizes, x: Spec) -> Spec:
        return x

    def view(self, k: Kernel, shape: Ints, x: Array) -> Array:
        return x

    def restride(self, s: Sizes, x: Spec, strides: Sequence[Size], out: Spec) -> tuple[Size, Sequence[Size]]:
        return 0, strides

    def vjp(self, b: GradientBuilder, g: Value, out: Value, x: Value) -> Gradients:
        return [g]


BY_GRAINS, NOWHERE = -1, -2
"""In the place of an axis: a tensor that has a row for each grain, and a value that no trip changes."""


@irdl_op_definition
class SpreadOp(CallOp):
    """A call that the run may split into calls on parts of a range, for several threads.

    The operands are the range's start and end; the grain, at whose multiples it may be cut; the values that the function
    updates and gives back; a scale and an offset for each of those; and others. Along its entry of `axes`, trip `i`
    touches only the `scale` positions of such a value that begin at `i * scale + offset`.
    """

    name = "pir.spread"
    arguments = var_operand_def(AnyValue)
    res = var_result_def(AnyValue)
    traits = traits_def(MemoryWriteEffect())
    callee: Setting[str] = Setting(str)  # IRDL has an op declare again what it takes over from another
    effects: Setting[bool] = Setting(bool, False)
    axes: Setting[Ints] = Setting(Ints)
    cycles: Setting[int] = Setting(int)
    """About how many one trip takes."""
    repeatable: Setting[bool] = Setting(bool)
    """Whether running a trip again does no harm."""
    kind: Setting[str] = Setting(str)
    reasons: Setting[Strings] = Setting(Strings, ())
    INTERNAL = True


IN_ORDER, ON_THREADS, IN_SIMD = "in order", "threads", "SIMD on threads"


class MapNote(NamedTuple):
    """How a map or a `prange` loop runs, and why not in each faster way."""

    kind: str
    place: Place
    form: str
    reasons: tuple[str, ...] = ()


def maps_under(block: Block) -> list[MapOp]:
    """The outermost ones."""
    return [op for op in walk(block) if isinstance(op, MapOp)]


def maps_around(op: Operation) -> Iterator[MapOp]:
    parent = op.parent_op()
    while parent is not None:
        if isinstance(parent, MapOp):
            yield parent
        parent = parent.parent_op()
