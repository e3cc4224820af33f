"""Fits the kernels of a program's outermost block into a budget, by dropping results and computing them again.

It plays the block in order. When the next op would not fit, it drops the value that is cheapest to get back for the
bytes and the time that its absence saves. That is the rule of dynamic tensor rematerialisation (Kirisame et al.), played
at compile time, where each value's next use is known. It runs after fusion and scheduling, so nothing undoes it.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, TensorOp, ViewOp, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.control import reads
from pir.dialects.program import Module
from pir.dialects.shape import BarrierOp
from pir.passes.analysis.cost import estimated_bytes
from pir.passes.analysis.inplace import reusable
from pir.passes.autodiff.flow import prune, reachable, substitute
from pir.passes.autodiff.footprint import Footprint, InputShapes
from pir.passes.rewrite import forward

MOST_RUNS = 4
"""How many times over the ops may run, on average. An order that needs more is given up."""
MOST_STEPS = 1000
"""How much searching an attempt may do for each op, before it is given up. This keeps planning linear."""
LONGEST_CHAIN = 256
"""A value is not dropped if it would take more ops than this to get back."""


def keep_joins(module: Module) -> None:
    """Takes back the recomputation that autodiff chose, where it draws on two or more kept tensors.

    The output of a residual block is such a value. Getting it back takes every block before it at once, which is the
    least memory while all of those are kept anyway, and the most once they too must be computed again.
    """
    first: dict[Hashable, Op] = {}
    twin: dict[SSAValue, SSAValue] = {}
    kept: dict[SSAValue, frozenset[SSAValue]] = {}
    """For a value that is computed again, the tensors behind barriers that it comes from."""
    for op in ops_of(module.body):
        if isinstance(op, BarrierOp):
            twin[op.result] = twin.get(op.operands[0], op.operands[0])
            kept[op.result] = frozenset([twin[op.result]])
        elif _can_repeat(op) and not op.regions and len(op.results) == 1:
            key = op.name, tuple(op.properties.items()), tuple(twin.get(value, value) for value in op.operands)
            if (earlier := first.setdefault(key, op)) is not op:
                twin[op.result] = earlier.result
                kept[op.result] = frozenset().union(*(kept.get(value, ()) for value in op.operands))
    for value, origins in kept.items():
        if sum(2 * estimated_bytes(origin) > estimated_bytes(value) for origin in origins) > 1:
            forward(value, twin[value])
    prune(module.body)


class Planner:
    """An order is a list of the block's ops, in which an op that comes again is computed again."""

    def __init__(self, block: Block, inputs: InputShapes, inplace: bool) -> None:
        self.block, footprint = block, Footprint(block, inputs)
        self.ops = [op for op in ops_of(block) if not isinstance(op, LiteralOp)]
        self.makers: dict[SSAValue, Op] = {result: op for op in self.ops for result in op.results}
        self.reads = {op: [value for value in reads(op) if value in self.makers] for op in self.ops}
        self.work = {op: 1 + footprint.work(op) for op in self.ops}
        self.inner = {op: footprint.inner_bytes(op) for op in self.ops}
        self.base: dict[SSAValue, SSAValue] = {}
        """The value whose storage a value shares, which may be itself."""
        self.size: dict[SSAValue, int] = {}
        self.sharers: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
        self.uses: defaultdict[SSAValue, list[int]] = defaultdict(list)
        """For a base, the positions of the ops that read it or a view of it."""
        self.users: defaultdict[Op, list[Op]] = defaultdict(list)
        for position, op in enumerate(self.ops):
            for value in self.reads[op]:
                self.uses[self.base[value]].append(position)
                self.users[self.makers[value]].append(op)
            for result in op.results:
                self.base[result] = self.base.get(op.operands[0], result) if isinstance(op, ViewOp) else result
                self.size[result] = 0 if isinstance(op, ViewOp) else footprint.bytes(result)
                self.sharers[self.base[result]].append(result)
        self.reuses = {op: reusable(op, self.reads[op] if inplace else ()) for op in self.ops}
        self.small = max(self.size.values(), default=0) // 256
        """A value no larger than this is kept for as long as anything wants it."""

    def growth(self, op: Op, dying: Collection[SSAValue]) -> int:
        """The bytes that `op` takes beside its operands, where it may overwrite those that are `dying`."""
        total, taken = self.inner[op], set()
        for result, operands in zip(op.results, self.reuses[op], strict=True):
            fitting = (v for v in operands if v in dying and v not in taken and self.size[v] == self.size[result])
            if (operand := next(fitting, None)) is None:
                total += self.size[result]
            taken.add(operand)
        return total

    def peak(self, order: list[Op]) -> int:
        """The most bytes that are live at once."""
        needed: set[SSAValue] = set()
        live = peak = 0
        for op in reversed(order):
            live -= sum(self.size[result] for result in op.results if result in needed)
            needed.difference_update(op.results)
            dying = {self.base[value] for value in self.reads[op]} - needed
            needed |= dying
            live += sum(map(self.size.__getitem__, dying))
            peak = max(peak, live + self.growth(op, dying))
        return peak

    def within(self, budget: int) -> list[Op]:
        """An order that fits `budget`; or else the leanest that can be found, which does not depend on `budget`."""
        best, low, high = self.ops, 0, self.peak(self.ops)
        if high <= budget:
            return best
        # The rule is greedy, so its cost does not fall steadily as the budget grows: try the neighbours too.
        orders = [_Play(self, int(budget * share)).order() for share in (1.06, 1, 0.94)]
        if fitting := [order for order in orders if order and self.peak(order) <= budget]:
            return min(fitting, key=lambda order: sum(map(self.work.__getitem__, order)))
        while high > budget and high - low > max(1, high // 16):
            middle = (low + high) // 2
            if (order := _Play(self, middle).order()) and (peak := self.peak(order)) <= middle:
                best, high = order, peak
            else:
                low = middle
        return best

    def apply(self, order: list[Op]) -> None:
        if len(order) == len(self.ops):
            return
        operands = {op: list(op.operands) for op in self.ops}
        latest: dict[SSAValue, SSAValue] = {}
        position = 0
        for op in order:
            if op is self.ops[position]:
                substitute(op, latest)
                position += 1
            else:
                self.block.insert_op_before(copy := op.clone(), self.ops[position])
                copy.operands = [latest.get(value, value) for value in operands[op]]
                latest.update(zip(op.results, copy.results, strict=True))
        prune(self.block)


def _can_repeat(op: Op) -> bool:
    return isinstance(op, TensorOp) and not isinstance(op, EntropyOp)


class _Play:
    """One attempt at one budget."""

    def __init__(self, planner: Planner, budget: int) -> None:
        self.p, self.budget = planner, budget
        self.now = self.live = self.steps = 0
        self.present: set[SSAValue] = set()
        self.held: dict[SSAValue, None] = {}
        """The bases that count toward `live`."""
        self.locks: Counter[SSAValue] = Counter()
        """How many waiting ops read each base."""
        self.owed: set[Op] = set()
        """The ops that will have to run again for what has been dropped."""

    def order(self) -> list[Op] | None:
        p, order = self.p, list[Op]()
        for self.now, goal in enumerate(p.ops):  # noqa: B020
            waiting = [self._locked(goal)]
            while waiting:
                if missing := [p.makers[value] for value in p.reads[waiting[-1]] if value not in self.present]:
                    # The longest way goes first, while the others take no room.
                    waiting.append(self._locked(max(missing, key=self._depth) if missing[1:] else missing[0]))
                    continue
                order.append(op := waiting.pop())
                spent = len(order) > MOST_RUNS * len(p.ops) or self.steps > MOST_STEPS * len(p.ops)
                if spent or not self._run(op, self.now + (op is goal)):
                    return None
        return order

    def _depth(self, op: Op) -> int:
        """How many ops must run for `op` to run now."""
        p = self.p
        depth = len(reachable(op.results, lambda v: (x for x in p.reads[p.makers[v]] if x not in self.present)))
        self.steps += depth
        return depth

    def _locked(self, op: Op) -> Op:
        self.locks.update(self.p.base[value] for value in self.p.reads[op])
        return op

    def _run(self, op: Op, upcoming: int) -> bool:
        p = self.p
        for result in op.results:
            if result in self.held:  # a kernel with several results gives them all again
                self._drop(result)
        bases = [p.base[value] for value in p.reads[op]]
        dying = {base for base in bases if self.locks[base] == bases.count(base) and p.uses[base][-1] < upcoming}
        while self.live + p.growth(op, dying) > self.budget:
            if not self._drop_cheapest():
                return False
        self.owed.discard(op)
        self.present.update(op.results)
        for result in op.results:
            if p.size[result]:
                self.held[result] = None
                self.live += p.size[result]
        self.locks.subtract(bases)
        for base in (*bases, *op.results):
            if base in self.held and not self.locks[base] and (not p.uses[base] or p.uses[base][-1] < upcoming):
                self._drop(base)
        return True

    def _is_droppable(self, base: SSAValue) -> bool:
        return self.p.size[base] > self.p.small and _can_repeat(self.p.makers[base])

    def _drop(self, base: SSAValue) -> None:
        del self.held[base]
        self.live -= self.p.size[base]
        if self._is_droppable(base):  # any other stays at hand: a later read just makes it live longer
            self.present.difference_update(self.p.sharers[base])

    def _drop_cheapest(self) -> bool:
        """Drops the value with the least work to get it back for its gain: its bytes, times how long it is not needed."""
        p, gains = self.p, []
        for base in self.held:
            if not self.locks[base] and self._is_droppable(base):
                needed_at = p.uses[base][bisect.bisect_left(p.uses[base], self.now)]
                if needed_at < len(p.ops) - 1:
                    gains.append((p.size[base] * (needed_at - self.now + 1), needed_at, base))
        best, lowest = None, math.inf
        for gain, needed_at, base in sorted(gains, key=lambda item: -item[0]):
            if (chain := self._chain(base, needed_at, lowest * gain)) is not None:
                ops = chain | self._dependents(p.makers[base])
                self.steps += len(ops)
                if (score := sum(p.work[op] for op in ops) / gain) < lowest:
                    best, lowest = (base, chain), score
        if best is not None:
            self._drop(best[0])
            self.owed |= best[1]
        return best is not None

    def _chain(self, base: SSAValue, time: int, most_work: float) -> set[Op] | None:
        """The ops that would have to run at `time` to get `base` back; None if that cannot be done in `most_work`."""
        p = self.p
        chain, pending = {p.makers[base]}, [p.makers[base]]
        while pending:
            self.steps += 1
            most_work -= p.work[op := pending.pop()]
            if most_work < 0 or not _can_repeat(op) or len(chain) > LONGEST_CHAIN:
                return None
            for value in p.reads[op]:
                source, maker = p.base[value], p.makers[value]
                at_hand = p.size[source] <= p.small or (source in self.held and p.uses[source][-1] >= time)
                if not at_hand and maker not in chain:
                    chain.add(maker)
                    pending.append(maker)
        return chain

    def _dependents(self, op: Op) -> set[Op]:
        """The ops that must run again, and that count on the results of `op` for it."""
        found, pending = set(), [op]
        while pending:
            for user in self.p.users[pending.pop()]:
                if user in self.owed and user not in found:
                    found.add(user)
                    pending.append(user)
        return found
