"""Works out the shapes in a map's body from those of its operands, with code that runs before any lane.

It assumes that the ops' rules hold, and that lanes which part and meet again bring the same shapes. A run for which
that is false takes its lanes one by one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayOp
from pir.dialects.base import LiteralOp, Op, TensorOp
from pir.dialects.building.builder import Builder
from pir.dialects.constant import constant_of
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.elementwise import ElementwiseOp, FloorDivOp, ModOp
from pir.dialects.maps import MapOp
from pir.dialects.overrides import CustomGradientOp
from pir.dialects.shape import CheckOp, DimOp
from pir.dialects.sizes import UNKNOWN, Size, Spec, is_, known
from pir.dialects.slicing import IndexOp
from pir.dialects.types import SIZE, Shape, TensorType, type_of
from pir.errors import VerifyError
from pir.passes.batching.terms import Term, Terms, identity
from pir.passes.batching.varying import Obstacle, Variation, is_array, sources

Sizes = tuple[Size, ...]
RAGGED = "lanes that take different paths may give different shapes"


def always_starts(loop: WhileOp) -> bool:
    first = constant_of(loop.operands[0])
    return first is not None and bool(first.all())


class Forecast(Terms):
    def __init__(self, b: Builder, operands: Sequence[SSAValue], variation: Variation) -> None:
        super().__init__(b)
        self.variation = variation
        self.shapes: dict[SSAValue, Sizes] = {variation.body.args[0]: ()}
        """Of one lane's tensors, and of the elements of its arrays."""
        self.numbers: dict[SSAValue, Size] = {}
        self.open: set[Op] = set()
        """The ops whose rules have checks that only the lanes can make."""
        self._static: dict[Hashable, int] = {}
        self.count = self.term(b.wrap(operands)[0])
        self._counts: dict[SSAValue, Size] = {variation.body.args[0]: self.count}
        for argument, x in zip(variation.body.args[1:], b.wrap(operands[1:]), strict=True):
            if argument not in variation.needed:
                continue
            self._define(argument, [*map(self.term, b.dims(x))] if x.ranked else ())
            if x.ranked and not x.rank and x.dtype.kind in "bi":
                self.numbers[argument] = self.term(x)
        self._block(variation.body)

    def static_shape(self, value: SSAValue) -> Shape:
        return tuple(size if known(size) else self._static.get(identity(size)) for size in self.shapes[value])

    def same(self, a: Size, b: Size, message: str, *details: object) -> Size:
        for term, number in ((a, b), (b, a)):
            if isinstance(term, Term) and known(number):
                self._static[identity(term)] = number
        return super().same(a, b, message, *details)

    def _define(self, value: SSAValue, found: Sequence[Size] = ()) -> None:
        type_ = type_of(value)
        tensor = type_ if isinstance(type_, TensorType) else type_.element
        if not tensor.ranked and (tensor is type_ or not getattr(type_, "empty", False)):
            if value in self.variation.varying or tensor is type_:
                raise Obstacle("the rank of a value is known only in a run")
        shape = tensor.shape if tensor.ranked else ()
        found = found if len(found) == len(shape) else [UNKNOWN] * len(shape)
        self.shapes[value] = tuple(other if size is None else size for size, other in zip(shape, found, strict=True))

    def _block(self, block: Block) -> None:
        for op in self.variation.ops(block):
            self.open.discard(op)
            if isinstance(op, WhileOp):
                self._loop(op)
            elif isinstance(op, IfOp):
                self._branch(op)
            elif isinstance(op, MapOp) and self.variation.enters(op):
                self._map(op)
            else:
                found = self._inferred(op)
                for index, result in enumerate(op.results):
                    self._define(result, found[index] if found else ())
                self.numbers[op.results[0]] = self._number(op)

    def _inferred(self, op: Op) -> list[Sizes]:
        if isinstance(op, CustomGradientOp):
            return [self.shapes.get(sources(result)[0], ()) for result in op.results]
        if isinstance(op, ArrayOp) or not isinstance(op, TensorOp) or op.SIZED_BY_DATA:
            return []
        count = op.tensor_count
        operands: list[Size] = [Spec(self.shapes[x], type_of(x).dtype) for x in op.operands[:count]]
        operands += [self.numbers.get(x, UNKNOWN) for x in op.operands[count:]]
        if isinstance(op, IndexOp) and op.position in self._counts:
            operands[1] = self.max(self._counts[op.position] - 1, 0)  # the last lane's stands for all
        self.undecided = False
        try:
            shapes = [spec.shape for spec in op.specs(self, operands)]
        except VerifyError:
            if isinstance(op, IndexOp) and op.position in self._counts:
                raise Obstacle("there are more lanes than rows", op) from None
            self.undecided, shapes = True, []
        if self.undecided:
            self.open.add(op)
        return shapes

    def _number(self, op: Op) -> Size:
        """What `op` gives, if that is one integer or bool that follows from the map's operands."""
        type_ = type_of(op.results[0])
        if not isinstance(type_, TensorType) or type_.shape or type_.dtype.kind not in "bi":
            return UNKNOWN
        if isinstance(op, DimOp):
            return self.shapes[op.x][op.axis]
        if isinstance(op, LiteralOp):
            constant = constant_of(op.result)
            return UNKNOWN if constant is None else constant.item()
        numbers: list[Size] = [self.numbers.get(x, UNKNOWN) for x in op.operands]
        if isinstance(op, CheckOp):
            return numbers[0]
        if isinstance(op, FloorDivOp | ModOp) and type_ == SIZE and not is_(numbers[1], 0):
            return numbers[0] % numbers[1] if isinstance(op, ModOp) else numbers[0] // numbers[1]
        if not isinstance(op, ElementwiseOp) or op.can_fail() or any(number is UNKNOWN for number in numbers):
            return UNKNOWN
        pairs = zip(numbers, op.operands, strict=True)
        operands = [n.value if isinstance(n, Term) else self.b.constant(n, type_of(x).dtype) for n, x in pairs]
        result = self.term(self.b.emit(type(op), *operands, **op.settings))
        if isinstance(result, Term):
            result.is_computed = True
        return result

    def _agreed(self, op: Op, first: Sizes, second: Sizes) -> Sizes:
        """The one shape of a value that some lanes bring from one path, and some from another."""
        for a, b in zip(first, second, strict=True):
            differ = identity(a) != identity(b) and ((known(a) and known(b)) or is_(a, 0) or is_(b, 0))
            if a is UNKNOWN or b is UNKNOWN or differ:
                raise Obstacle(RAGGED, op)
        return tuple(self.same(a, b, RAGGED) for a, b in zip(first, second, strict=True))

    def _branch(self, op: IfOp) -> None:
        for block in op.blocks:
            self._block(block)
        for index in self.variation.places(op.results):
            result = op.results[index]
            first, second = (self.shapes[x] for x in sources(result))
            if is_array(result):
                self._define(result)
            elif self.variation.diverges(op) and result in self.variation.varying:
                self._define(result, self._agreed(op, first, second))
            else:
                pairs = zip(first, second, strict=False)
                self._define(result, [a if identity(a) == identity(b) else UNKNOWN for a, b in pairs])

    def _loop(self, op: WhileOp) -> None:
        places, following = self.variation.places(op.body.args), terminator(op.body).operands[1:]
        for index in places:
            self._define(op.body.args[index], self.shapes[op.operands[1 + index]])
        meeting = self.variation.places(op.results) if self.variation.diverges(op) else []
        is_settled = False
        while not is_settled:  # each round makes a size unknown, or is the last
            self._block(op.body)
            is_settled = True
            for index in places:
                argument = op.body.args[index]
                before, after = self.shapes[argument], self.shapes[following[index]]
                if is_array(argument):
                    continue
                pairs = zip(before, after, strict=True)
                kept = tuple(a if self._keeps(a, b, index in meeting) else UNKNOWN for a, b in pairs)
                is_settled &= [*map(identity, kept)] == [*map(identity, before)]
                self.shapes[argument] = kept
        for index in self.variation.places(op.results):
            result, last = op.results[index], self.shapes[following[index]]
            first = last if always_starts(op) else self.shapes[op.body.args[index]]
            if is_array(result):
                self._define(result)
            else:
                self._define(result, self._agreed(op, first, last) if index in meeting else first)

    def _keeps(self, before: Size, after: Size, is_wanted: bool) -> bool:
        """Whether a trip leaves a size as it is, or can be assumed to."""
        if identity(before) == identity(after):
            return True
        if before is UNKNOWN or after is UNKNOWN or is_(before, 0) or is_(before, 1):
            return False
        if known(before) if known(after) else after.is_computed and not is_wanted:
            return False
        self.same(before, after, RAGGED)
        return True

    def _map(self, op: MapOp) -> None:
        count: Size = self.numbers.get(op.operands[0], UNKNOWN)
        if count is UNKNOWN:
            raise Obstacle("the number of lanes of an inner map is not known before the outer one starts", op)
        self.require(count > 0, "an inner map has no lanes")
        self._counts[op.body.args[0]], self.shapes[op.body.args[0]] = count, ()
        for argument, operand in zip(op.body.args[1:], op.operands[1:], strict=True):
            self._define(argument, self.shapes[operand])
            self.numbers[argument] = self.numbers.get(operand, UNKNOWN)
        self._block(op.body)
        for index in self.variation.places(op.results):
            self._define(op.results[index], (count, *self.shapes[op.outputs[index]]))
