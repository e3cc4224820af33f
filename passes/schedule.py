"""Orders the independent ops of each block so as to lower the peak.

A few orders are tried against the one that the block has, on a model of its memory. One is taken only if the model
says that it holds less or copies less, and is worse in neither. Nothing moves past an op with an effect.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from pir.base.ownership import PIN_RATIO
from pir.dialects.array import ArrayAddOp, ArrayCreateOp, ArrayEditOp
from pir.dialects.base import Op, ViewOp, ops_of
from pir.dialects.calls import CallOp, functions_in, is_or_has_call
from pir.dialects.constant import is_literal
from pir.dialects.control import FunctionOp, IfOp, WhileOp, has_effects, is_control
from pir.dialects.index import ScatterOp
from pir.dialects.program import Module
from pir.dialects.slicing import SetSliceOp
from pir.passes.analysis.cost import SMALL, covered_share, estimated_bytes
from pir.passes.analysis.inplace import grows, reusable
from pir.passes.analysis.liveness import Liveness
from pir.passes.base import ProgramPass
from pir.passes.rewrite import base_of, move_before


class SchedulePass(ProgramPass):
    """Reorders ops to lower the peak, and so that a value is read before it is updated in place."""

    name = "pir-schedule"

    def run(self, module: Module) -> None:
        liveness = Liveness(module.body)
        for block in (module.body, *(function.body for function in functions_in(module.body).values())):
            _schedule(block, liveness, module.body)


def _schedule(block: Block, liveness: Liveness, root: Block) -> int:
    """Gives the most that the block holds beyond what it starts with."""
    model = _Model(block, liveness, root)
    *nodes, end = model.nodes
    if not model.storages:
        return max(node.inner for node in model.nodes)
    best = given = _Run(model)
    for node in model.nodes:
        given.run(node)
    by_need = [*end.producers, *nodes]
    floor = max(node.floor() for node in model.nodes) - model.given
    for goals, yielding in ((nodes, False), (by_need, False), (by_need, True)):
        if best.peak <= floor and not best.copies:
            break
        run = _Run(model, yielding)
        run.demand(goals)
        run.run(end)
        if run.peak <= best.peak and run.copies <= best.copies and (run.peak, run.copies) != (best.peak, best.copies):
            best = run
    if best is not given:
        for node in best.order[:-1]:
            move_before(node.op, end.op)
    return best.peak


@dataclass(eq=False)
class _Storage:
    """The buffer behind a value and its views."""

    size: int
    readers: list[_Node] = field(default_factory=list)


@dataclass(eq=False)
class _Node:
    op: Op
    position: int
    producers: list[_Node]
    reads: list[_Storage]
    made: int = 0
    """The bytes of its results."""
    inner: int = 0
    """What its regions hold for a while."""
    need: int = 0
    """About how much it takes to compute from nothing, as in Sethi and Ullman's numbering."""
    results: list[_Storage] = field(default_factory=list)
    reuses: list[_Storage] = field(default_factory=list)
    updates: list[_Storage] = field(default_factory=list)
    """What it changes a part of. It has to copy all of that, unless it is the last reader."""
    users: list[_Node] = field(default_factory=list)

    def urgency(self) -> tuple[int, int]:
        """What needs the most, and leaves the least, goes first."""
        return self.made - self.need, self.position

    def floor(self) -> int:
        """What is live while it runs, in any order."""
        reused = sum(storage.size for storage in self.reuses)
        return sum(storage.size for storage in self.reads) + self.inner + max(0, self.made - reused)


class _Model:
    """A block's ops, and the large buffers that it owns."""

    def __init__(self, block: Block, liveness: Liveness, root: Block) -> None:
        ops = [op for op in ops_of(block) if not (isinstance(op, FunctionOp) or any(map(is_literal, op.results)))]
        self.storages: dict[SSAValue, _Storage] = {}
        self.nodes: list[_Node] = []
        for value in (*block.args, *_handed(block, liveness)):
            if base_of(value).owner is not root and not is_literal(base_of(value)):
                self.define(value, estimated_bytes(value))
        self.given = sum(storage.size for storage in self.storages.values())
        nodes: dict[object, _Node] = {}
        fence: _Node | None = None
        for position, op in enumerate(ops):
            values = liveness.reads(op)
            is_fence = has_effects(op) or is_or_has_call(op)  # a callee may write in place what has been read before it
            before = self.nodes[fence.position if fence else 0 :] if is_fence else [fence] if fence else []
            producers = list(dict.fromkeys([*(nodes[v.owner] for v in values if v.owner in nodes), *before]))
            node = nodes[op] = _Node(op, position, producers, self.of(values))
            for storage in node.reads:
                storage.readers.append(node)
            if is_control(op):
                node.inner = max(_schedule(inner, liveness, root) for inner in op.blocks)
            self.add_results(node)
            held = 0
            producers.sort(key=_Node.urgency)
            for producer in producers:
                producer.users.append(node)
                node.need = max(node.need, held + producer.need)
                held += producer.made
            node.need = max(node.need, held + node.made + node.inner)
            self.nodes.append(node)
            fence = node if is_fence else fence

    def of(self, values: Sequence[SSAValue]) -> list[_Storage]:
        return list(dict.fromkeys(self.storages[value] for value in values if value in self.storages))

    def define(self, value: SSAValue, size: int) -> None:
        if size > SMALL:
            self.storages[value] = _Storage(size)

    def add_results(self, node: _Node) -> None:
        op = node.op
        if isinstance(op, ViewOp):
            if (base := self.storages.get(op.operands[0])) is None:
                return
            size = min(estimated_bytes(op.result), int(base.size * (covered_share(op) or 1)))
            if not op.NARROWS or size * PIN_RATIO > base.size:
                self.storages[op.result] = base
                return
            self.define(op.result, size)  # `unpin` copies it if it outlives its base
        elif isinstance(op, ArrayAddOp | ArrayCreateOp):  # an array holds what went into it
            self.define(op.result, max(SMALL + 1, sum(storage.size for storage in node.reads)))
        else:
            for result in op.results:
                self.define(result, estimated_bytes(result))
        node.results = self.of(op.results)
        node.made = sum(storage.size for storage in node.results)
        if node.made and node.reads:
            node.updates = self.of(_updated(op))
            takes_over = isinstance(op, ArrayEditOp | WhileOp | CallOp) or bool(node.updates)
            node.reuses = self.of(op.operands if takes_over else [v for vs in reusable(op, op.operands) for v in vs])


def _updated(op: Op) -> list[SSAValue]:
    """The values of which `op` changes a part, in its regions too."""
    if not is_control(op):
        return [op.operands[0]] if isinstance(op, SetSliceOp | ScatterOp | ArrayEditOp) or grows(op) else []
    inside = [value for block in op.blocks for inner in ops_of(block) for value in _updated(inner)]
    if isinstance(op, WhileOp):
        return [start for start, argument in zip(op.operands[1:], op.body.args, strict=True) if argument in inside]
    return inside


def _handed(block: Block, liveness: Liveness) -> list[SSAValue]:
    """The values from outside that die in a branch."""
    if not isinstance(block.parent_op(), IfOp):
        return []
    dying = {value for op in ops_of(block) for value in (*liveness.after[op], *liveness.moved.get(op, ()))}
    return [value for value in liveness.captures[block] if value in dying]


class _Run:
    """Plays a block in some order, and measures it."""

    def __init__(self, model: _Model, yielding: bool = False) -> None:
        self.end = model.nodes[-1]
        self.yielding = yielding
        """Whether an op that could overwrite an operand lets the other readers go first, as an update always does."""
        self.order: list[_Node] = []
        self.live = self.peak = self.copies = 0
        self.waiting = {node: len(node.producers) for node in model.nodes}
        """For each op that has not run, how many of its producers have not."""
        self.unread = {storage: len(storage.readers) for storage in model.storages.values()}
        self.changed = [(node.position, node) for node in model.nodes if not node.producers]
        """A heap of the ops that may have become free to run."""
        self.queued = {node for _, node in self.changed}
        self.patience = 4 * len(model.nodes)
        """How many steps may be wasted on readers that turn out to need the update. This keeps the pass linear."""

    def dying(self, storages: list[_Storage]) -> int:
        return sum(storage.size for storage in storages if self.unread[storage] == 1)

    def run(self, node: _Node) -> None:
        self.peak = max(self.peak, self.live + node.inner + max(0, node.made - self.dying(node.reuses)))
        self.live += sum(storage.size for storage in node.results if storage.readers) - self.dying(node.reads)
        self.copies += sum(self.unread[storage] > 1 for storage in node.updates)
        self.order.append(node)
        del self.waiting[node]
        for storage in node.reads:
            self.unread[storage] -= 1
            if self.unread[storage] == 1:
                self.review(next(reader for reader in reversed(storage.readers) if reader in self.waiting))
        for user in node.users:
            self.waiting[user] -= 1
            self.review(user)

    def review(self, node: _Node) -> None:
        if not self.waiting[node] and node not in self.queued:
            self.queued.add(node)
            heapq.heappush(self.changed, (node.position, node))

    def run_free_ops(self) -> None:
        """Runs each op that is ready, and frees as much as it makes."""
        while self.changed:
            _, node = heapq.heappop(self.changed)
            self.queued.remove(node)
            held_back = node is self.end or node.inner or node.op.BARRIER
            if node in self.waiting and not held_back and node.made <= self.dying(node.reads):
                if all(self.unread[storage] == 1 for storage in node.updates):
                    self.run(node)

    def wanted_before(self, node: _Node) -> Iterator[tuple[_Node, bool]]:
        """What should run before `node`, and whether it could do without: the other readers of what it updates."""
        yield from ((producer, False) for producer in node.producers)
        targets = node.updates
        if not targets and self.yielding and node.reuses and not self.dying(node.reuses):
            targets = [min(node.reuses, key=self.unread.__getitem__)]
        for target in targets:
            if self.patience > 0:
                self.patience -= len(target.readers)
                yield from ((other, True) for other in target.readers if other not in (node, self.end))

    def demand(self, goals: Sequence[_Node]) -> None:
        """Runs each goal after just what it needs, depth first."""
        self.run_free_ops()
        for goal in goals:
            path = {goal: (self.wanted_before(goal), False)} if goal in self.waiting else {}
            while path:
                node = next(reversed(path))
                before, optional = next(path[node][0], (None, False)) if node in self.waiting else (None, False)
                if before is None:
                    path.popitem()
                    if node in self.waiting:
                        self.run(node)
                        self.run_free_ops()
                elif before in path:
                    while not optional:  # a reader needs the update itself, so give that reader up
                        _, (_, optional) = path.popitem()
                        self.patience -= 1
                elif before in self.waiting and not (optional and self.patience <= 0):
                    path[before] = self.wanted_before(before), optional
