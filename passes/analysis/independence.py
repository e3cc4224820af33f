"""Proves that the trips of a counted loop can run in any order. Each loop value must have one of a few roles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from pir.dialects.base import Op, static_size
from pir.dialects.bits import EntropyOp
from pir.dialects.calls import CallOp
from pir.dialects.constant import constant_of
from pir.dialects.control import IfOp, WhileOp, YieldOp, captures, terminator, walk
from pir.dialects.elementwise import AddOp, MaxOp, MinOp, MulOp, SubOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.logic import AndOp, GreaterOp, LessOp, OrOp, SelectOp, XorOp
from pir.dialects.overflow import OverflowsOp
from pir.dialects.python import RaiseOp
from pir.dialects.shape import BroadcastOp, CheckOp, DimOp, RefineOp, TransposeOp
from pir.dialects.sizes import is_
from pir.dialects.slicing import IndexOp, SetSliceOp, SliceOp, WriteOp
from pir.dialects.types import SIZE, TensorType, tensor_type, type_of
from pir.passes.analysis.positions import Position, counter_bounds, is_outside, position_of

_COMBINERS: dict[type[Op], type[Op]] = {SubOp: AddOp} | {
    cls: cls for cls in (AddOp, MulOp, MaxOp, MinOp, AndOp, OrOp, XorOp)
}
_MODES: dict[str, type[Op]] = {"add": AddOp, "mul": MulOp, "max": MaxOp, "min": MinOp}


class Dependent(Exception):
    """The trips may depend on each other, for this reason."""

    def __init__(self, problem: str, at: Operation | None = None) -> None:
        line = at.place.line if isinstance(at, Op) else 0
        super().__init__(f"line {line}: {problem}" if line else problem)


class Kept:
    """It only passes through checks."""


@dataclass
class Owned:
    """A tensor of which each trip touches a stretch along `axis`, which moves on by the same scale from trip to trip.

    The run must find that no stretch is longer than that scale.
    """

    axis: int
    positions: list[Position]
    fixed: list[SSAValue]
    """Further positions along the axis that trips read. The run must find that no trip owns them."""
    is_read: bool


@dataclass
class Reduced:
    """Trips only combine it with values of their own."""

    combiner: type[Op]
    overflow: str | None
    """The message of the check on a sum of Python's integers."""


@dataclass
class Last:
    """Each trip replaces it, and none reads it."""


@dataclass
class Flagged:
    """Trips may set it to one constant, and none reads it."""


@dataclass
class Chosen:
    """It is replaced whenever a trip's value beats the loop value `leader` by `comparison`, as a maximum is."""

    leader: int
    comparison: type[Op]


Role = Kept | Owned | Reduced | Last | Flagged | Chosen


@dataclass
class Independence:
    counter: int
    limit: SSAValue
    roles: dict[int, Role]


def independence(loop: WhileOp, counter: int, called: Sequence[Op] = ()) -> Independence:
    """`called` has the ops of the functions that the loop may call. Raises `Dependent` where there is no proof."""
    args = loop.body.args
    if (bounds := counter_bounds(args[counter])) is None:
        raise Dependent("it may end early")
    ops = [*walk(loop.body), *called]
    for op in ops:
        if (op.EFFECT and not isinstance(op, CallOp)) or isinstance(op, EntropyOp):
            raise Dependent("it has an effect, such as printing or drawing from a generator", op)
    for value in (*args, *captures(loop.body)):
        if not (isinstance(type_ := type_of(value), TensorType) and type_.ranked):
            raise Dependent("it uses a list, or a value of unknown rank")
    flows = {index: _Flow(loop, index) for index in range(len(args)) if index != counter}
    roles = {index: flow.role(args[counter], flows) for index, flow in flows.items()}
    changing = Counter(x for index, flow in flows.items() if not isinstance(roles[index], Kept) for x in flow.versions)
    for value, count in changing.items():
        if count > 1:
            raise Dependent("it mixes two variables that trips change", _maker(value))
    if any(isinstance(role, Owned) and role.is_read for role in roles.values()):
        for op in ops:
            if isinstance(op, RaiseOp) and op.operands:  # only a second run of the trip could give those to Python
                raise Dependent("it updates elements, and may raise an error with a value of the run", op)
    return Independence(counter, bounds[1], roles)


def _maker(value: SSAValue) -> Operation | None:
    return value.owner if isinstance(value, OpResult) else None


def sources_of(value: SSAValue) -> Sequence[SSAValue]:
    """What a result of an If, or a value of an inner loop, may be."""
    op = value.owner.parent_op() if isinstance(value, BlockArgument) else value.owner
    if isinstance(op, IfOp) and isinstance(value, OpResult):
        return [terminator(block).operands[value.index] for block in op.blocks]
    if isinstance(op, WhileOp) and isinstance(value, OpResult | BlockArgument):
        return [source.operands[1 + value.index] for source in (op, terminator(op.body))]
    return op.operands[1:] if isinstance(op, SelectOp) else ()


@dataclass
class _Flow:
    """Follows one loop value through a trip."""

    loop: WhileOp
    index: int
    versions: dict[SSAValue, None] = field(default_factory=dict)
    """All that it becomes."""
    changes: list[Op] = field(default_factory=list)
    """The ops that compute a version from another."""
    readers: list[tuple[Operation, int]] = field(default_factory=list)
    """The other ops that take a version, each with the operand's number."""

    def __post_init__(self) -> None:
        self.argument = self.loop.body.args[self.index]
        self.last = terminator(self.loop.body).operands[1 + self.index]
        pending: list[SSAValue] = [self.argument]
        while pending:
            if (value := pending.pop()) not in self.versions:
                self.versions[value] = None
                for use in value.uses:
                    pending += self._following(use.operation, use.index)
        self.replacements = [
            (value, side, source)
            for value in self.versions
            for side, source in enumerate(() if value is self.argument else sources_of(value))
            if source not in self.versions
        ]
        """Each version that may be another value instead: on which side of its choice, and that value."""

    def _following(self, user: Operation, position: int) -> Sequence[SSAValue]:
        owner = user.parent_op() if isinstance(user, YieldOp) else user
        if owner is self.loop:
            if position == 1 + self.index:
                return ()
        elif isinstance(owner, WhileOp) and position:
            return owner.body.args[position - 1], owner.results[position - 1]
        elif isinstance(owner, IfOp) and owner is not user:
            return (owner.results[position],)
        elif isinstance(user, DimOp):
            return ()
        elif isinstance(user, CheckOp | RefineOp) and not position:
            return user.results
        elif isinstance(user, SelectOp) and position:
            self.changes += [user] * bool(tensor_type(user.result).shape)
            return user.results
        elif type(user) in _COMBINERS or (isinstance(user, WriteOp | BroadcastOp) and not position):
            assert isinstance(user, Op)
            self.changes.append(user)
            return user.results
        self.readers.append((user, position))
        return ()

    def role(self, counter: SSAValue, flows: dict[int, _Flow]) -> Role:
        if self._is_kept():
            return Kept()
        if not self.argument.uses and self.last not in self.versions:
            if tensor_type(self.argument).size is None and not is_outside(self.last, self.loop):
                raise Dependent("the last trip's array is used after it", _maker(self.last))
            return Last()
        if self.last not in self.versions:
            raise Dependent("a trip reads what an earlier one has assigned", _maker(self.last))
        if not self.changes and not tensor_type(self.argument).shape:
            return self._assigned(flows)
        if self.replacements:
            raise Dependent("a variable is both updated and replaced", _maker(self.replacements[0][2]))
        if self.changes and all(isinstance(op, WriteOp) for op in self.changes):
            try:
                return self._owned(counter)
            except Dependent:
                if not all(isinstance(op, ScatterOp) and op.mode != "set" for op in self.changes):
                    raise
        return self._reduced()

    def _is_kept(self) -> bool:
        seen: set[SSAValue] = {self.argument}
        pending = [self.last]
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                sources = value.owner.operands[:1] if isinstance(value.owner, CheckOp) else sources_of(value)
                if value not in self.versions or not sources:
                    return False
                pending += sources
        return True

    # Writes to separate elements

    def _owned(self, counter: SSAValue) -> Owned:
        problem = Dependent("trips may write the same element", self.changes[0])
        for axis in range(len(tensor_type(self.argument).shape)):
            role = Owned(axis, [], [], any(isinstance(op, ScatterOp) and op.mode != "set" for op in self.changes))
            if not all(self._takes_in(role, _ends(op, axis), counter) for op in self.changes):
                continue
            for reader, ends in (read for user, index in self.readers for read in _reads(user, index, axis)):
                if len(ends) == 1 and type_of(ends[0]) == SIZE and is_outside(ends[0], self.loop):
                    role.fixed.append(ends[0])
                elif self._takes_in(role, ends, counter):
                    role.is_read = True
                else:
                    problem = Dependent("a trip may read an element that another writes", reader)
                    break
            else:
                return role
        raise problem

    def _takes_in(self, role: Owned, ends: Sequence[SSAValue], counter: SSAValue) -> bool:
        """Adds what an op touches to the trip's stretch, unless that can never be the trip's own."""
        for number, end in enumerate(ends):
            new = position_of(end, self.loop, counter)
            if new is None or not new.scale or (role.positions and new.scale != role.positions[0].scale):
                return False
            if number:  # a slice stops ahead of it
                new.offset[()] = new.offset.get((), 0) - 1
            role.positions.append(new)
        if not ends:
            return False
        first = role.positions[0]
        if first.scale.keys() != {()}:
            return True
        spreads = (abs(x.offset.get((), 0) - first.offset.get((), 0)) for x in role.positions)
        return max(spreads) < first.scale[()] and (first.scale[()] > 1 or not any(x.inner for x in role.positions))

    # Reductions

    def _reduced(self) -> Reduced:
        combiners, overflow = set[type[Op] | None](), None
        for op in self.changes:
            if isinstance(op, BroadcastOp):
                if not self._keeps_the_shape(op):
                    raise Dependent("a variable may change its shape", op)
                continue
            own = [x in self.versions for x in op.operands]
            if sum(own) > 1 or (isinstance(op, SubOp) and own[1]):
                raise Dependent("a trip uses the result of those before it", op)
            combiners.add(_MODES.get(op.mode) if isinstance(op, ScatterOp) else _COMBINERS.get(type(op)))
            is_put_back = all(isinstance(use.operation, BroadcastOp) for use in op.result.uses)
            if not (isinstance(op, WriteOp) or is_put_back or self._has_its_shape(op)):
                raise Dependent("a variable may change its shape; update it in place, as with +=", op)
        for user, _ in self.readers:
            if not (isinstance(user, OverflowsOp) and user.of != "mul" and (overflow := _message(user))):
                raise Dependent("a trip uses the result of those before it", user)
        if len(combiners) != 1 or (combiner := combiners.pop()) is None:
            raise Dependent("a variable is updated in a way that depends on the order", next(iter(self.changes), None))
        return Reduced(combiner, overflow)

    def _has_its_shape(self, op: Op) -> bool:
        others = [x for x in op.operands if x not in self.versions]
        is_static = tensor_type(self.argument).size is not None
        return op.result.type == self.argument.type and (is_static or all(tensor_type(x).size == 1 for x in others))

    def _keeps_the_shape(self, op: BroadcastOp) -> bool:
        shape = tensor_type(self.argument).shape
        if len(op.operands) != 1 + len(shape):
            return False
        for axis, size in enumerate(op.operands[1:]):
            dim = size.owner
            is_own = isinstance(dim, DimOp) and dim.axis == axis and dim.x in self.versions
            if not is_own and (shape[axis] is None or not is_(static_size(size), shape[axis] or 0)):
                return False
        return True

    # Assignments under conditions

    def _assigned(self, flows: dict[int, _Flow]) -> Chosen | Flagged:
        for leader in flows.values():
            if (comparison := leader._leads(flows)) is not None and self._follows(leader):
                return Chosen(leader.index, comparison)
        if self.readers:
            raise Dependent("a trip reads what an earlier one has assigned", self.readers[0][0])
        constants = [constant_of(source) for _, _, source in self.replacements]
        if tensor_type(self.argument).dtype.kind in "biu" and all(x is not None for x in constants):
            if len({x.item() for x in constants if x is not None}) == 1:
                return Flagged()
        raise Dependent("which trip assigns a variable last depends on the order", _maker(self.last))

    def _leads(self, flows: dict[int, _Flow]) -> type[Op] | None:
        """The comparison, if this is updated only as in `if x > best: best = x`, and nothing else depends on that."""
        if self.changes or not self.readers or tensor_type(self.argument).shape:
            return None
        comparisons = set[type[Op]]()
        for test, position in self.readers:
            if not isinstance(test, GreaterOp | LessOp) or test.operands[1 - position] in self.versions:
                return None
            comparisons.add(GreaterOp if isinstance(test, GreaterOp) == bool(position) else LessOp)
            old, new = test.operands[position], test.operands[1 - position]
            results = [result for use in test.result.uses for result in use.operation.results]
            for use in test.result.uses:
                choice = use.operation
                if use.index or not isinstance(choice, SelectOp | IfOp) or (choice.regions and choice.can_fail()):
                    return None
            own = [list(sources_of(result)) for result in results if result in self.versions]
            followers = [flow for flow in flows.values() if not flow.versions.keys().isdisjoint(results)]
            if own != [[new, old]] or not all(any(x in flow.versions for flow in followers) for x in results):
                return None
            if not all(flow._follows(self) for flow in followers):
                return None
        return comparisons.pop() if len(comparisons) == 1 else None

    def _follows(self, leader: _Flow) -> bool:
        """Whether this is replaced exactly when `leader` is."""
        if self.changes or (self.readers and self is not leader):
            return False
        tests = []
        for value, side, _ in self.replacements:
            if side or not isinstance(value.owner, SelectOp | IfOp):
                return False
            tests.append(value.owner.operands[0].owner)
        return Counter(tests) == Counter(test for test, _ in leader.readers)


def _message(test: OverflowsOp) -> str | None:
    """That of the check which is all that `test` is for."""
    op: Operation = test
    while not isinstance(op, CheckOp):
        if len(op.results) != 1 or not op.results[0].has_one_use():
            return None
        op = next(iter(op.results[0].uses)).operation
    return op.message


def _ends(op: Operation, axis: int) -> Sequence[SSAValue]:
    """What `op` touches along `axis` of its first operand: a position, a start and a stop, or nothing for anything."""
    if isinstance(op, ScatterOp | GatherOp):
        return [op.indices[axis - op.axis]] if 0 <= axis - op.axis < len(op.indices) else []
    if isinstance(op, IndexOp):
        return [op.position] if op.axis == axis else []
    for step in op.path(op.bounds) if isinstance(op, SetSliceOp | SliceOp) else ():
        if step.axis == axis:
            return step.numbers[:2] if step.is_index or is_(static_size(step.numbers[2]), 1) else []
        if step.is_index and step.axis < axis:
            axis -= 1
    return []


def _reads(user: Operation, index: int, axis: int) -> Iterator[tuple[Operation, Sequence[SSAValue]]]:
    """Each op that reads elements through `user`, with its `_ends`."""
    if index:
        yield user, []
    elif (whole := _axis_in_view(user, axis)) is not None:
        for use in user.results[0].uses:
            yield from _reads(use.operation, use.index, whole)
    elif not isinstance(user, DimOp):
        yield user, _ends(user, axis)


def _axis_in_view(op: Operation, axis: int) -> int | None:
    """Where `axis` is in a view that has all of it."""
    if isinstance(op, TransposeOp):
        return op.perm.index(axis)
    if isinstance(op, IndexOp) and op.axis != axis:
        return axis - 1 if op.axis < axis else axis
    return axis if isinstance(op, SliceOp) and axis not in op.axes else None
