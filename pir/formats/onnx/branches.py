"""Ifs whose branches disagree: in the rank of a result, in being optional, or because one can only fail.

PyTorch exports `x.squeeze(1)` as an If that drops the axis only where its size is 1, so the result has one of two
ranks. The IR's ops need static ranks. So the ranks that such a value can have are noted here, and a node that uses
it is built once for each, under an If on the rank. Ranks that the node cannot take drop out, which soon leaves one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_half
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, YieldOp
from pir.dialects.types import F32, ArrayType, DType, TensorType, Type, join
from pir.errors import LoadError, VerifyError
from pir.formats.onnx.items import Item, Maybe, flatten, unflatten
from pir.formats.onnx.limits import check_nesting
from pir.formats.onnx.precision import Half, converted, like, mark_of, marked

Build = Callable[[], Sequence[Any]]
MAX_RANKED_INPUTS = 4
"""How many inputs of one node may be of uncertain rank: it is built for every combination."""


def is_unranked(x: Any) -> bool:
    return isinstance(x, Value) and isinstance(type_ := x.type, TensorType) and not type_.ranked


class Branches:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.lacked_rank = False
        """Whether some node needed a rank that nothing tells."""
        self._candidates: dict[SSAValue, list[TensorType]] = {}

    # Optionals

    def optional(self, item: Item) -> Maybe:
        if isinstance(item, Maybe):
            return item
        of_sequence = isinstance(item.type, ArrayType)
        items = item if of_sequence else self.part(self.b.append(self.b.array(item.dtype), item), item)
        return Maybe(self.b.constant(True), items, of_sequence)

    def content(self, item: Item) -> Value:
        """What an optional holds; any other value as it is."""
        if isinstance(item, Value):
            return item
        return item.items if item.of_sequence else self.part(item.items[0], item.items)

    # Float16

    def widened(self, x: Value) -> Value:
        """`x`, or for a float16 value a `Half`."""
        return marked(self._converted(x, F32), x.dtype) if is_half(x.dtype) else x

    def declared(self, x: Value) -> Value:
        """`x` in the dtype that the model declares for it."""
        return self._converted(x, x.declared) if isinstance(x, Half) else x

    def _converted(self, x: Value, dtype: DType) -> Value:
        if isinstance(x.type, TensorType) and self.candidates(x):
            return self.for_each_rank([marked(x, None)], [0], lambda ranked: [ranked.astype(dtype)])[0]
        return self.note(converted(x, dtype), [TensorType(dtype, type_.shape) for type_ in self.candidates(x)])

    # Ranks

    def candidates(self, x: Value) -> list[TensorType]:
        """One type for each rank that `x` can have, or that its elements can. Empty if they are not known."""
        type_ = x.type.element if isinstance(x.type, ArrayType) else x.type
        return [type_] if type_.ranked else self._candidates.get(x.ssa, [])

    def merge(self, x: Value, sources: Iterable[Value]) -> Value:
        """Notes that `x` is one of `sources`, or an element of them, or an array of them."""
        return self.note(x, (type_ for source in sources for type_ in self.candidates(source)))

    def part(self, x: Value, source: Value) -> Value:
        """`x`, an element of `source` or an array of it, with all that is noted of that."""
        return like(self.merge(x, [source]), source)

    def stacked(self, items: Value, axis: int = 0, new_axis: bool = True) -> Value:
        """The elements of an array as one tensor."""
        b, types = self.b, self.candidates(items)
        join_items = b.array_stack if new_axis else b.array_concat
        if isinstance(items.type, ArrayType) and items.type.element.ranked or not types:
            self.lacked_rank |= not types
            return like(join_items(items, axis), items)

        def joined(rank: int) -> list[Value]:
            return [b.refine(join_items(items, b.axis(axis, rank)), [None] * rank)]

        def attempt(rank: int, *others: int) -> Sequence[Value]:
            if not others:
                return joined(rank)
            found = b.dim(b.shape(items[0]), 0) + int(new_axis) == rank
            return self.branch(found, lambda: joined(rank), lambda: attempt(*others))

        ranks = [len(type_.shape) + new_axis for type_ in types]
        none = [b.zeros([0] * ranks[-1], items.dtype)]
        return like(self.branch(b.length(items) > 0, lambda: attempt(*ranks), lambda: none)[0], items)

    def note(self, x: Value, types: Iterable[TensorType]) -> Value:
        """Notes that `x`, or each of its elements, is of one of `types`."""
        if not (x.type.element if isinstance(x.type, ArrayType) else x.type).ranked:
            by_rank: dict[int, Any] = {}
            for type_ in types:
                by_rank[len(type_.shape)] = join(type_, by_rank.get(len(type_.shape), type_)) or type_
            self._candidates[x.ssa] = [by_rank[rank] for rank in sorted(by_rank)]
        return x

    def for_each_rank(
        self,
        arguments: Sequence[Any],
        positions: Iterable[int],
        build: Callable[..., Sequence[Any]],
        alike: bool = False,
    ) -> Sequence[Any]:
        """`build(*arguments)`, with a static rank for the tensors at `positions`. With `alike`, they all have one."""
        unranked = [(i, x) for i in positions if is_unranked(x := arguments[i])]
        if not unranked:
            return build(*arguments)
        b, (position, x) = self.b, unranked[0]
        if not self.candidates(x) or (len({y.ssa for _, y in unranked}) > MAX_RANKED_INPUTS and not alike):
            self.lacked_rank = True
            raise VerifyError(f"the rank of input {position + 1} is not known before the run; declare its shape")

        def attempt(type_: TensorType, *others: TensorType) -> Sequence[Any]:
            def refined() -> Sequence[Any]:
                ranked = b.narrowed(x, type_)
                narrower = [like(ranked, y) if isinstance(y, Value) and y.ssa is x.ssa else y for y in arguments]
                for i, y in unranked if alike else ():
                    if is_unranked(narrower[i]):
                        narrower[i] = like(b.refine(y, [None] * ranked.rank), y)
                return self.for_each_rank(narrower, [i for i, _ in unranked], build)

            if not others:
                return refined()
            return self.branch(b.dim(b.shape(x), 0) == len(type_.shape), refined, lambda: attempt(*others))

        return attempt(*self.candidates(x))

    # If

    def branch(self, condition: Value, then: Build, otherwise: Build) -> Sequence[Any]:
        """An If. A branch that cannot work on the shapes that reach it fails the runs that take it, not the load."""
        b = self.b
        if (fixed := b.known(condition)) is not None:
            return (then if fixed.item() else otherwise)()
        check_nesting(len(b.scopes))
        sides: list[tuple[Block, Sequence[Any]]] = []
        errors: dict[bool, VerifyError] = {}
        for taken, build in ((True, then), (False, otherwise)):
            block = Block()
            try:
                with b.inside(block):
                    sides.append((block, build()))
            except VerifyError as error:
                block.drop_all_references()
                errors[taken] = error
            except LoadError:  # the node may be tried again
                for built in (block, *(other for other, _ in sides)):
                    built.drop_all_references()
                raise
        if not sides:
            raise errors[True]
        for taken, problem in errors.items():
            message = f"node {problem.place.node!r}: {problem.message}" if problem.place.node else problem.message
            condition = b.check(condition, ~condition if taken else condition, message)
            with b.inside(block := Block()):
                stand_ins = [like(self._stand_in(x.type), x) for x in flatten(sides[0][1])]
            sides.insert(not taken, (block, unflatten(stand_ins, sides[0][1])))
        return self._joined(condition, sides)

    def _stand_in(self, type_: Type) -> Value:
        if isinstance(type_, ArrayType):
            return self.b.array(type_.dtype)
        return self.b.zeros([size or 0 for size in type_.shape] if type_.ranked else [], type_.dtype)

    def _joined(self, condition: Value, sides: list[tuple[Block, Sequence[Any]]]) -> list[Any]:
        b, (first, second) = self.b, (items for _, items in sides)
        if len(first) != len(second):
            raise LoadError(f"its branches give {len(first)} and {len(second)} outputs")
        optional = [isinstance(x, Maybe) or isinstance(y, Maybe) for x, y in zip(first, second, strict=True)]
        yielded = []
        for block, items in sides:
            with b.inside(block):
                items = [self.optional(x) if wrap else x for x, wrap in zip(items, optional, strict=True)]
                yielded.append(flatten(items))
        wide = [mark_of(x) or mark_of(y) for x, y in zip(*yielded, strict=True)]
        for (block, _), values in zip(sides, yielded, strict=True):
            with b.inside(block):
                values[:] = [self.widened(x) if half else x for x, half in zip(values, wide, strict=True)]
                b.emit_all(YieldOp, *values)
        results = b.insert(IfOp.make([condition.ssa], at=b.place, blocks=[block for block, _ in sides]))
        noted = [self.merge(x, sources) for x, *sources in zip(results, *yielded, strict=True)]
        return unflatten(map(marked, noted, wide), items)
