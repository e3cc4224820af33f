"""Fits the kernels of a program's outermost block into a budget, by dropping results and computing them again.

It plays the block in order. When the next op would not fit, it drops the value that is cheapest to get back for the
bytes and the time that its absence saves. That is the rule of dynamic tensor rematerialisation (Kirisame et al.), played
at compile time, where each value's next use is known. It runs after fusion and scheduling, so nothing undoes it.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, TensorOp, ViewOp, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.control import reads
from pir.passes.autodiff.flow import prune, substitute
from pir.passes.autodiff.footprint import Footprint, InputShapes

MOST_RUNS = 6
"""How many times over the ops may run, on average. An order that needs more is given up."""
LONGEST_CHAIN = 256
"""A value is not dropped if it would take more ops than this to get back."""


class Planner:
    """An order is a list of the block's ops, in which an op that comes again is computed again."""

    def __init__(self, block: Block, inputs: InputShapes) -> None:
        self.block, footprint = block, Footprint(block, inputs)
        self.ops = [op for op in ops_of(block) if not isinstance(op, LiteralOp)]
        self.makers = {result: op for op in self.ops for result in op.results}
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
        self.small = max(self.size.values(), default=0) // 256
        """A value no larger than this is kept for as long as anything wants it."""

    def peak(self, order: list[Op]) -> int:
        """The most bytes that are live at once, were nothing done in place."""
        spans: list[list[int]] = []
        current: dict[SSAValue, list[int]] = {}
        for time, op in enumerate(order):
            for value in self.reads[op]:
                current[value][1] = time
            spans.append([time, time, self.inner[op]])
            for result in op.results:
                if self.base[result] is result:
                    spans.append([time, time, self.size[result]])
                current[result] = spans[-1] if self.base[result] is result else current[op.operands[0]]
        changes = [0] * (len(order) + 1)
        for start, end, size in spans:
            changes[start] += size
            changes[end + 1] -= size
        return max(itertools.accumulate(changes))

    def within(self, budget: int) -> list[Op]:
        """An order that fits `budget`; or else the leanest that can be found, which does not depend on `budget`."""
        if (order := self._fitting(budget)) is not None:
            return order
        best, low, high = self.ops, 0, self.peak(self.ops)
        while high - low > max(1, high // 32):
            middle = (low + high) // 2
            if (order := self._fitting(middle)) is None:
                low = middle
            else:
                best, high = order, self.peak(order)
        return best

    def _fitting(self, budget: int) -> list[Op] | None:
        if self.peak(self.ops) <= budget:
            return self.ops
        order = _Play(self, budget).order()
        return order if order is not None and self.peak(order) <= budget else None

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
        self.now = self.live = 0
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
                missing = next((value for value in p.reads[waiting[-1]] if value not in self.present), None)
                if missing is not None:
                    waiting.append(self._locked(p.makers[missing]))
                    continue
                order.append(op := waiting.pop())
                if len(order) > MOST_RUNS * len(p.ops) or not self._run(op, self.now + (op is goal)):
                    return None
        return order

    def _locked(self, op: Op) -> Op:
        self.locks.update(self.p.base[value] for value in self.p.reads[op])
        return op

    def _run(self, op: Op, upcoming: int) -> bool:
        p = self.p
        for result in op.results:
            if result in self.held:  # a kernel with several results gives them all again
                self._drop(result)
        while self.live + p.inner[op] + sum(p.size[result] for result in op.results) > self.budget:
            if not self._drop_cheapest():
                return False
        self.owed.discard(op)
        self.present.update(op.results)
        for result in op.results:
            if p.size[result]:
                self.held[result] = None
                self.live += p.size[result]
        self.locks.subtract(bases := [p.base[value] for value in p.reads[op]])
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
        best = min(self._candidates(), key=lambda candidate: candidate[0], default=None)
        if best is not None:
            self._drop(best[1])
            self.owed |= best[2]
        return best is not None

    def _candidates(self) -> Iterator[tuple[float, SSAValue, set[Op]]]:
        p = self.p
        for base in self.held:
            if self.locks[base] or not self._is_droppable(base):
                continue
            needed_at = p.uses[base][bisect.bisect_left(p.uses[base], self.now)]
            if needed_at < len(p.ops) - 1 and (chain := self._chain(base, needed_at)) is not None:
                work = sum(map(p.work.__getitem__, chain | self._dependents(p.makers[base])))
                yield work / (p.size[base] * (needed_at - self.now + 1)), base, chain

    def _chain(self, base: SSAValue, time: int) -> set[Op] | None:
        """The ops that would have to run at `time` to get `base` back; None if that cannot be done."""
        p = self.p
        chain, pending = {p.makers[base]}, [p.makers[base]]
        while pending:
            for value in p.reads[pending.pop()]:
                source, maker = p.base[value], p.makers[value]
                if p.size[source] <= p.small or (source in self.held and p.uses[source][-1] >= time) or maker in chain:
                    continue
                if not _can_repeat(maker) or len(chain) > LONGEST_CHAIN:
                    return None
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
