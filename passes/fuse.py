"""Groups ops into kernels.

A group works over one *domain*, a shape. It is one of:

- elementwise ops on the domain, and reductions of it along one set of axes, with elementwise ops on the reduced rows:
  this covers softmax and layer norm;
- a matmul or a convolution, followed by elementwise ops such as a bias and an activation, and by those that
  decode or spread out their other operands;
- elementwise ops followed by a pad, which then write straight into the padded result.

Slices, transposes and broadcasts need no fusing: they are views, and kernels read through their strides.
"""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from pir.dialects.base import Ints, Op, ops_of
from pir.dialects.constant import ConstantOp, is_literal
from pir.dialects.control import YieldOp, blocks_under, has_effects, reads
from pir.dialects.conv import ConvOp
from pir.dialects.elementwise import CastOp, ElementwiseOp
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.names import set_name
from pir.dialects.program import Module
from pir.dialects.quantised import I8, NARROW_PRODUCTS, U8
from pir.dialects.reduce import ReduceOp, reduced_shape
from pir.dialects.sizes import Size, known
from pir.dialects.slicing import PadOp
from pir.dialects.types import type_of
from pir.passes.analysis.cost import SMALL, allocates, estimated_bytes
from pir.passes.analysis.symbolic import Shapes, same_shape, same_size
from pir.passes.base import DevicePass
from pir.passes.rewrite import ancestor_in

MOST_OPS, MOST_INPUTS = 96, 24
"""Past these a kernel runs out of registers, and its compile time grows faster than its size."""
SEARCH_LIMIT = 200
"""How many groups the search for a cycle may visit before it assumes one. This keeps the pass linear."""
ANCHORS = (MatMulOp, ConvOp, *NARROW_PRODUCTS)


class FusePass(DevicePass):
    """Groups ops into kernels."""

    name = "pir-fuse"

    def run(self, module: Module) -> None:
        fuse(module, self.has_kernel or (lambda op: True))


def fuse(module: Module, supports: Callable[[Op], bool]) -> None:
    """`supports` says which elementwise ops, reductions, pads, matmuls and convolutions the device can fuse."""
    shapes = Shapes(module.op)
    for block in blocks_under(module.body):
        _BlockFusion(block, shapes, supports).run()


@dataclass(eq=False)
class _Group:
    """Ops that will be one kernel, or one op that stays as it is."""

    ops: list[Op]
    last: int
    """The position of the last op, where the group will stand."""
    domain: Sequence[Size] | None = None
    """None for a group that takes no more ops."""
    axes: Ints = ()
    anchored: bool = False
    users: set[_Group] = field(default_factory=set)
    merged_into: _Group | None = None

    @property
    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def inputs(self) -> list[SSAValue]:
        members = set(self.ops)
        return list(dict.fromkeys(v for op in self.ops for v in op.operands if v.owner not in members))

    def outputs(self, also_inside: Op | None = None) -> list[SSAValue]:
        inside = {*self.ops, also_inside}
        return [op.result for op in self.ops if any(use.operation not in inside for use in op.result.uses)]

    def widens(self) -> bool:
        """Whether it only works elementwise, and gives more than it reads: it decodes bytes, or spreads out vectors."""
        plain = self.domain is not None and not (self.anchored or self.axes)
        return plain and 2 * sum(map(estimated_bytes, self.inputs())) < estimated_bytes(self.ops[-1].result)


def _widens_bytes(op: Op) -> bool:
    return isinstance(op, CastOp) and type_of(op.operands[0]).dtype in (I8, U8) and op.to.itemsize > 1


def _is_inlined(value: SSAValue) -> bool:
    """Whether a kernel has this operand in its code."""
    return isinstance(value.owner, ConstantOp) and value.owner.type.size == 1


class _BlockFusion:
    def __init__(self, block: Block, shapes: Shapes, supports: Callable[[Op], bool]) -> None:
        self.block, self.shapes, self.supports = block, shapes, supports
        self.groups: dict[Op, _Group] = {}
        self.position: dict[Op, int] = {}
        self.anchors: list[int] = []
        """The positions of the products."""
        self.last_allocation = -1
        """The position of the latest op that makes a large tensor and will not vanish into a later kernel."""
        self.last_effect = -1
        """No group reaches across this position, so that effects keep their order and wait for nothing."""

    def run(self) -> None:
        ops = ops_of(self.block)
        self.position = {op: index for index, op in enumerate(ops)}
        self.anchors = [index for index, op in enumerate(ops) if isinstance(op, ANCHORS)]
        for op in ops:
            self.visit(op)
        groups = list(dict.fromkeys(group.current for group in self.groups.values()))
        if any(len(group.ops) > 1 for group in groups):
            self.rebuild(groups)

    def producers(self, values: Sequence[SSAValue]) -> list[_Group]:
        found = (self.groups[v.owner].current for v in values if isinstance(v.owner, Op) and v.owner in self.groups)
        return sorted(dict.fromkeys(found), key=lambda group: -group.last)

    def visit(self, op: Op) -> None:
        group = self.groups[op] = _Group([op], self.position[op])
        producers = self.producers(reads(op))
        for producer in producers:
            producer.users.add(group)
        kinds = (ElementwiseOp, ReduceOp, PadOp, *ANCHORS)
        if isinstance(op, kinds) and self.supports(op):
            group.anchored = isinstance(op, ANCHORS)
            group.axes = op.axes if isinstance(op, ReduceOp) else ()
            group.domain = self.shapes[op.operands[0] if isinstance(op, ReduceOp | PadOp) else op.result]
            if any(producer.anchored for producer in producers):
                producers.sort(key=_Group.widens)  # an anchor joins only a lone op, so it goes before those
            for producer in () if group.anchored else producers:
                if self.may_merge(producer, group, op) and not self.would_cycle(producer, group):
                    self.merge(producer, group)
            if isinstance(op, PadOp) or (len(group.ops) == 1 and same_shape(group.domain, [1] * len(group.domain))):
                group.domain = None  # single numbers are cheaper in registers, or on the host, than in a kernel
        if allocates(op) and not isinstance(op, ElementwiseOp):
            self.last_allocation = self.position[op]
        if has_effects(op):
            self.last_effect = self.position[op]

    def may_merge(self, producer: _Group, group: _Group, op: Op) -> bool:
        if producer.domain is None or group.domain is None or len(producer.ops) + len(group.ops) > MOST_OPS:
            return False
        if producer.last < self.last_effect or (producer.axes and group.axes and producer.axes != group.axes):
            return False
        if producer.anchored and (len(group.ops) > 1 or not isinstance(op, ElementwiseOp)):
            return False
        if group.anchored and not (producer.widens() and not producer.outputs(also_inside=op)):
            return False
        if self.decodes_too_soon(producer, op):
            return False
        made = set(producer.ops)
        inputs = group.inputs()
        if any(v.owner in made and isinstance(v.owner, ReduceOp) and not v.owner.keepdims for v in inputs):
            return False  # its axes no longer line up with the domain's
        if sum(not _is_inlined(v) and v.owner not in made for v in {*inputs, *producer.inputs()}) > MOST_INPUTS:
            return False
        if isinstance(op, PadOp):
            static = all(map(_is_inlined, op.operands[1:]))
            return (
                static and not producer.axes and op.operands[0].has_one_use() and producer.outputs() == [op.operands[0]]
            )
        return self.domains_agree(producer, group, op) and not self.would_hold_more(producer)

    def decodes_too_soon(self, producer: _Group, op: Op) -> bool:
        """Whether `op` starts to decode bytes for a reader that cannot join `producer`. They wait as bytes."""
        if not _widens_bytes(op):
            return False
        while isinstance(user := op.result.get_user_of_unique_use(), ElementwiseOp) and user.parent is self.block:
            if not all(v is op.result or is_literal(v) or estimated_bytes(v) <= SMALL for v in user.operands):
                break
            op = user
        if producer.anchored and isinstance(user, ReduceOp):
            return True
        last = max((self.position[ancestor_in(self.block, use.operation)] for use in op.result.uses), default=0)
        return bisect.bisect_right(self.anchors, producer.last) < bisect.bisect_left(self.anchors, last)

    def domains_agree(self, producer: _Group, group: _Group, op: Op) -> bool:
        assert producer.domain is not None and group.domain is not None
        if same_shape(producer.domain, group.domain):
            return True
        if producer.axes:
            return len(group.ops) == 1 and not group.axes and same_shape(group.domain, self.row(producer))
        if producer.anchored or group.anchored or len(producer.domain) != len(group.domain):
            return False
        # Dynamic sizes may differ by broadcasting. That is harmless for values that stay inside the kernel.
        pairs = zip(producer.domain, group.domain, strict=True)
        return all(same_size(a, b) or not known(a) for a, b in pairs) and not producer.outputs(also_inside=op)

    def row(self, group: _Group) -> Sequence[Size]:
        return reduced_shape(tuple(group.domain or ()), group.axes, keepdims=True)

    def would_hold_more(self, producer: _Group) -> bool:
        """Whether delaying `producer` past an allocation would keep more of its inputs alive than it has outputs."""
        if self.last_allocation <= producer.last:
            return False
        freed = 0

        def is_past(user: Operation) -> bool:
            return isinstance(user, Op) and user in self.groups and self.groups[user].current.last <= producer.last

        for value in producer.inputs():
            local = isinstance(value.owner, Op) and value.owner in self.groups and not is_literal(value)
            if local and all(is_past(use.operation) for use in value.uses):
                freed += estimated_bytes(value)
        return freed > sum(map(estimated_bytes, producer.outputs())) + SMALL

    def would_cycle(self, producer: _Group, group: _Group) -> bool:
        """Whether a path leads from one of the two to the other through a third group."""
        for start, goal in ((producer, group), (group, producer)):
            seen = {user.current for user in start.users} - {start, goal}
            pending = list(seen)
            while pending:
                following = {user.current for user in pending.pop().users} - seen
                if goal in following or len(seen) > SEARCH_LIMIT:
                    return True
                seen |= following
                pending += following
        return False

    def merge(self, producer: _Group, group: _Group) -> None:
        if producer.axes:
            group.domain = producer.domain
        group.ops = sorted(producer.ops + group.ops, key=self.position.__getitem__)
        group.axes, group.anchored = group.axes or producer.axes, group.anchored or producer.anchored
        producer.merged_into = group
        group.users = {user.current for user in group.users | producer.users} - {group}

    def rebuild(self, groups: list[_Group]) -> None:
        """Puts the groups in an order that respects their uses and stays closest to the old one."""
        users = {group: {user.current for user in group.users} - {group} for group in groups}
        waiting = dict.fromkeys(groups, 0)
        for group in groups:
            for user in users[group]:
                waiting[user] += 1
        ready = [(group.last, group) for group in groups if not waiting[group]]
        heapq.heapify(ready)
        while ready:
            _, group = heapq.heappop(ready)
            for op in group.ops:
                op.detach()
            self.block.add_op(_fused(group) if len(group.ops) > 1 else group.ops[0])
            for user in users[group]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (user.last, user))


def _fused(group: _Group) -> Op:
    """Moves a group's ops into a FusedOp, which takes over their uses."""
    members, inputs = set(group.ops), group.inputs()
    outputs = group.outputs() or [group.ops[-1].result]
    operands = [value for value in inputs if not _is_inlined(value)]
    body = Block(arg_types=[value.type for value in operands])
    inner: dict[SSAValue, SSAValue] = dict(zip(operands, body.args, strict=True))
    for value in filter(_is_inlined, inputs):
        assert isinstance(value.owner, Op)
        body.add_op(constant := value.owner.clone())
        inner[value] = constant.result
    for op in group.ops:
        op.operands = [inner.get(value, value) for value in op.operands]
        body.add_op(op)
    body.add_op(end := YieldOp.make(outputs, at=group.ops[-1].place))
    fused = FusedOp.make(operands, at=group.ops[-1].place, blocks=[body])
    for old, new in zip(outputs, fused.results, strict=True):
        old.replace_uses_with_if(new, lambda use: use.operation not in members and use.operation is not end)
        set_name(new, old.name_hint)
    return fused
