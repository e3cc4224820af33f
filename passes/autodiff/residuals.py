"""What the forward pass keeps for the backward pass.

Gradients are first built as if every forward value were at hand. Then the forward values that they read are cut off
from their sources at the least cost in bytes, by a minimum cut. What lies on the cut is kept, and what lies beyond it is
computed again. Only cheap ops may lie beyond it, so no product or convolution runs twice.

    %y = relu(%x * %gain)              the backward pass reads %x, and %y > 0
    keeps %x alone; or the bool mask alone, if nothing else needs %x
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from xdsl.ir import Block, SSAValue

from pir.base.ownership import PIN_RATIO
from pir.dialects.array import ArrayReadOp
from pir.dialects.base import Op, TensorOp, ViewOp, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import block_of, captures, reads, walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.encoded import DecodeOp
from pir.dialects.index import GatherOp
from pir.dialects.overrides import StopGradientOp
from pir.dialects.shape import BarrierOp, IotaOp, MeasureOp
from pir.dialects.slicing import PadOp
from pir.dialects.types import ArrayType, TensorType, tensor_type, type_of
from pir.passes.analysis.cost import SMALL, estimated_bytes
from pir.passes.analysis.min_cut import sink_side
from pir.passes.autodiff.flow import prune, reachable, substitute
from pir.passes.autodiff.slopes import join_slopes
from pir.passes.autodiff.tables import Tables, reads_a_part
from pir.passes.rewrite import move_before

CHEAP = (ElementwiseOp, ViewOp, MeasureOp, IotaOp, GatherOp, PadOp, ArrayReadOp, StopGradientOp, DecodeOp)
HANDLE = 64
"""What it costs to keep a value, beside its bytes."""


class Residuals:
    """Joins a forward block to the backward block that still reads its values directly.

    `is_forward` tells the values of the forward pass, here or further out, and `is_free` those that cost nothing to keep.
    """

    def __init__(
        self,
        forward: Block,
        backward: Block,
        is_forward: Callable[[SSAValue], bool],
        is_free: Callable[[SSAValue], bool],
        gradients: Collection[SSAValue],
        tables: Tables,
    ) -> None:
        self.forward, self.backward, self.is_forward, self.is_free = forward, backward, is_forward, is_free
        self.tables = tables
        self.moved: set[Op] = set()
        prune(backward)
        join_slopes(backward, lambda value: is_forward(value) and value not in gradients)
        self._move_forward(gradients)
        self._again: set[SSAValue] = set()
        self._shielded: dict[SSAValue, SSAValue] = {}

    def _move_forward(self, gradients: Collection[SSAValue]) -> None:
        """Moves the ops that read no gradient, such as a mask or a size, to the forward block: the cut may keep theirs."""
        ops = ops_of(self.forward)
        after: dict[SSAValue, int] = {result: index + 1 for index, op in enumerate(ops) for result in op.results}
        for op in list(walk(self.backward)):
            runs_anyway = isinstance(op, TensorOp | ArrayReadOp) and op.parent is self.backward
            movable = isinstance(op, MeasureOp) or (runs_anyway and not any(v in gradients for v in op.results))
            if movable and all(map(self.is_forward, op.operands)) and not all(map(self.is_free, op.operands)):
                x = op.operands[0]
                if op.parent is self.backward or block_of(x) is self.forward or x in self.tables:
                    position = max(after.get(value, 0) for value in op.operands)
                    move_before(op, ops[position])
                    after.update(dict.fromkeys(op.results, position))
                    self.moved.add(op)

    def _recipe(self, value: SSAValue) -> Op | None:
        """The op that may compute `value` again."""
        op = value.owner
        if not isinstance(op, Op) or op.parent is not self.forward or self.is_free(value):
            return None
        if reads_a_part(op) and self.tables.outweighs(op.operands[0], self.forward):
            return None
        return op if op in self.moved or (isinstance(op, CHEAP) and not op.BARRIER) else None

    def choose(self) -> list[SSAValue]:
        """Makes the cut, and gives what the backward block must be given: values of the forward block, and those tables
        from outside it that are not free."""

        def inputs(value: SSAValue) -> Sequence[SSAValue]:
            return () if (op := self._recipe(value)) is None else op.operands

        def costs(value: SSAValue) -> bool:
            return self.is_forward(value) and not self.is_free(value)

        wanted = [value for value in captures(self.backward) if self.is_forward(value)]
        found = reachable(wanted, inputs)
        recipes = {value: op for value in found if (op := self._recipe(value))}
        self._again = _beyond_cut(list(filter(costs, found)), recipes, set(wanted))
        used = reachable(wanted, lambda value: inputs(value) if value in self._again else ()) - self._again
        own = [*self.forward.args, *(result for op in ops_of(self.forward) for result in op.results)]
        tables = [value for value in captures(self.forward) if value in used and value in self.tables and costs(value)]
        return [*(value for value in own if value in used), *tables]

    def connect(self, loaded: dict[SSAValue, SSAValue], barriers: bool = False) -> None:
        """Has the backward block read `loaded` for the kept values, and compute the others just before their first use.

        `barriers` is for two blocks that are to become one, where CSE would otherwise undo that.
        """
        loaded, fresh = dict(loaded), set[SSAValue]()
        for user in ops_of(self.backward):
            pending = reads(user)
            while pending:
                if (value := pending.pop()) in loaded or value not in self._again:
                    continue
                op = value.owner
                assert isinstance(op, Op)
                if missing := [v for v in op.operands if v in self._again and v not in loaded]:
                    pending += [value, *missing]
                    continue
                self.backward.insert_op_before(copy := op.clone(loaded), user)
                if barriers and (not fresh.isdisjoint(copy.operands) or self._shield(copy)):
                    fresh.update(copy.results)
            substitute(user, loaded)

    def _shield(self, op: Op) -> bool:
        """Puts a barrier before the largest operand, unless it would do no harm to keep the result after all."""
        tensors = [v for v in op.operands if isinstance(type_of(v), TensorType) and not isinstance(v.owner, ConstantOp)]
        if isinstance(op, ViewOp | ArrayReadOp) or estimated_bytes(op.result) <= SMALL or not tensors:
            return False
        if not tensor_type(largest := max(tensors, key=estimated_bytes)).ranked:
            return False
        if largest not in self._shielded:
            self.backward.insert_op_before(barrier := BarrierOp.make([largest], at=op.place), op)
            self._shielded[largest] = barrier.result
        op.operands = [self._shielded[value] if value is largest else value for value in op.operands]
        return True


def _cost(value: SSAValue) -> int:
    if isinstance(value.type, ArrayType):
        return 1 << 40  # anything sooner: the next edit of a kept array copies it
    size, op = estimated_bytes(value), value.owner
    if isinstance(op, ViewOp) and not op.BARRIER:
        whole = estimated_bytes(op.operands[0])
        if not op.NARROWS or size * PIN_RATIO > whole:  # it holds all of its operand
            size = max(size, whole) + HANDLE
    return size + HANDLE


def _beyond_cut(values: list[SSAValue], recipes: dict[SSAValue, Op], wanted: set[SSAValue]) -> set[SSAValue]:
    """The values to compute again, so that what is kept for `wanted` costs least; and of such choices the fewest."""
    # Each value is an edge from node 2i to node 2i + 1, as wide as its cost.
    node, source = {value: 2 * i for i, value in enumerate(values)}, -1
    tensors = sum(_cost(value) for value in values if not isinstance(value.type, ArrayType))
    edges: list[tuple[int, int, float]] = []
    for value in values:
        feeding = {node[v] + 1 for v in recipes[value].operands if v in node} if value in recipes else {source}
        edges.append((node[value], node[value] + 1, 1 + min(_cost(value), tensors + 1)))
        edges += [(at, node[value], math.inf) for at in feeding]
    beyond = sink_side(edges, source, [node[value] + 1 for value in values if value in wanted])
    return {value for value in values if node[value] in beyond}
