"""Replaces an op by an equal one before it, unless holding the earlier result would cost more than it saves."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.constant import is_literal
from pir.dialects.control import block_of, is_control
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.program import Module
from pir.dialects.sizes import known
from pir.dialects.types import TensorType, tensor_type, type_of
from pir.passes.analysis.cost import allocates, estimated_bytes, result_bytes, worth_keeping
from pir.passes.analysis.inplace import is_part_of_written
from pir.passes.analysis.symbolic import Shapes
from pir.passes.base import ProgramPass
from pir.passes.rewrite import ancestor_in, is_movable, move_before, replace


class CSEPass(ProgramPass):
    """Merges equal ops, where that does not cost more memory than it is worth."""

    name = "pir-cse"

    def run(self, module: Module) -> None:
        _Merging(module).block(module.body)


class _Allowance:
    """Lets a block keep values that are dwarfed, whatever the sizes of a run, by one that it has made anyway.

    So a transformer's layers share their positions and masks, which have a few bytes for each token.
    """

    SHARE = 8

    def __init__(self, shapes: Callable[[], Shapes]) -> None:
        self.shapes, self.made, self.kept, self.spent = shapes, list[SSAValue](), set[Op](), 0
        self.largest: dict[tuple[int, ...], int] = {}
        """For each combination of dynamic sizes, the most bytes that a value has had for each of their elements."""

    def measure(self, value: SSAValue) -> tuple[tuple[int, ...], int]:
        shape = self.shapes()[value]
        static = math.prod(filter(known, shape)) * type_of(value).dtype.itemsize
        return tuple(sorted(id(size) for size in shape if not known(size))), static

    def grant(self, op: Op) -> bool:
        if op in self.kept or not all(map(_is_dynamic, op.results)):
            return op in self.kept
        while self.made:
            symbols, nbytes = self.measure(self.made.pop())
            self.largest[symbols] = max(self.largest.get(symbols, 0), nbytes)
        needs = [*map(self.measure, op.results)]
        wanted, total = Counter[int](), self.spent + sum(nbytes for _, nbytes in needs)
        for symbols, _ in needs:
            wanted |= Counter(symbols)
        if any(total * self.SHARE <= nbytes and wanted <= Counter(key) for key, nbytes in self.largest.items()):
            self.kept.add(op)
            self.spent = total
        return op in self.kept


def _is_dynamic(value: SSAValue) -> bool:
    return isinstance(type_ := type_of(value), TensorType) and type_.ranked and type_.size is None


class _Merging:
    def __init__(self, module: Module) -> None:
        self.root = module.body
        shapes = functools.cache(lambda: Shapes(module.op))
        self.allowances = defaultdict[Block, _Allowance](lambda: _Allowance(shapes))
        self.literals: dict[Hashable, Op] = {}
        self.available: dict[Hashable, Op] = {}
        """The ops in scope, by what they compute."""
        self.equal: dict[SSAValue, SSAValue] = {}
        """For a result that is computed again, the first one: ops on either may still be merged."""
        self.position: dict[Op, int] = {}
        self.allocations: dict[Block, list[int]] = {}
        """For each position of a block, how many large results are made before it."""
        self.last_uses: dict[SSAValue, int] = {}

    def block(self, block: Block) -> None:
        ops, shadowed = ops_of(block), []
        self.position.update((op, index) for index, op in enumerate(ops))
        counts = self.allocations[block] = [0]
        for op in ops:
            if is_control(op):
                for inner in op.blocks:
                    self.block(inner)
            elif isinstance(op, LiteralOp):
                self.literal(op)
            elif is_movable(op):
                key = self.key(op)
                earlier = self.available.get(key)
                if earlier is not None and self.pays(earlier, op):
                    self.merge(earlier, op)
                else:
                    if earlier is not None:
                        self.equal.update(zip(op.results, map(self.first, earlier.results), strict=True))
                    shadowed.append((key, earlier))
                    self.available[key] = op
            counts.append(counts[-1] + (op.parent is block and allocates(op)))
            if counts[-1] > counts[-2] and not isinstance(op, ElementwiseOp) and not is_control(op):
                self.allowances[block].made += filter(_is_dynamic, op.results)
        for key, earlier in reversed(shadowed):
            if earlier is None:
                del self.available[key]
            else:
                self.available[key] = earlier

    def first(self, value: SSAValue) -> SSAValue:
        return self.equal.get(value, value)

    def key(self, op: Op) -> Hashable:
        # 0.0 equals -0.0, so floats go by their text.
        settings = [repr(value) if isinstance(value, float) else value for value in op.settings.values()]
        return type(op), *settings, *map(self.first, op.operands), *(type_of(result) for result in op.results)

    def literal(self, op: Op) -> None:
        """Literals cost nothing to keep, so one copy of each serves the whole program."""
        earlier = self.literals.setdefault(self.key(op), op)
        if earlier is not op:
            replace(op, earlier.results)
        elif op.parent is not self.root:
            move_before(op, ancestor_in(self.root, op))

    def last_use(self, value: SSAValue) -> int:
        """A position in the block that defines `value`."""
        if value not in self.last_uses:
            home = block_of(value)
            assert home is not None
            positions = (self.position[ancestor_in(home, use.operation)] for use in value.uses)
            self.last_uses[value] = max(positions, default=0)
        return self.last_uses[value]

    def pays(self, earlier: Op, op: Op) -> bool:
        if is_part_of_written(op) and op.parent is not earlier.parent and tensor_type(op.result).size != 1:
            return False  # a branch that writes the base would have to copy it, or the part
        if isinstance(op, ViewOp):  # its base is alive here anyway, unless that was computed again
            return op.operands[0] is earlier.operands[0] or is_literal(op.operands[0])
        if worth_keeping(op):
            return True
        assert earlier.parent is not None
        anchor = ancestor_in(earlier.parent, op)
        here, dies = self.position[anchor], max(self.position[earlier], *map(self.last_use, earlier.results))
        if dies >= here:
            return True
        if anchor is not op:
            return False  # it would be held through a whole loop, or for a branch that is not taken
        counts = self.allocations[earlier.parent]
        if counts[here] == counts[dies + 1] or self.freed_sooner(op) >= result_bytes(op):
            return True
        return self.allowances[earlier.parent].grant(earlier)

    def freed_sooner(self, op: Op) -> int:
        """The bytes of the operands that are held only for `op` and its twin."""
        own = [v for v in set(op.operands) if isinstance(v.owner, Op) and v.owner.parent is op.parent]
        held = [v for v in own if not isinstance(v.owner, LiteralOp | ViewOp) and self.last_use(v) == self.position[op]]
        return sum(estimated_bytes(v) for v in held if sum(1 for _ in zip(range(3), v.uses, strict=False)) == 2)

    def merge(self, earlier: Op, op: Op) -> None:
        assert earlier.parent is not None
        for old, new in zip(op.results, earlier.results, strict=True):
            if new in self.last_uses:
                until = self.last_use(old) if op.parent is earlier.parent else 0
                self.last_uses[new] = max(self.last_uses[new], until, self.position[ancestor_in(earlier.parent, op)])
        replace(op, earlier.results)
