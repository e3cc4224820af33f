"""The builder that each op's `vjp` gets, and the form that gradients have.

- The gradient of a tensor has its shape. Where the rank is unknown, the gradient is flat.
- The gradient of an array is an array of the same length. An element need only broadcast to its shape, so that
  zeros can be made from the length alone.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import block_of
from pir.dialects.gradient_builder import GradientBuilder
from pir.dialects.program import Module
from pir.dialects.shape import BarrierOp, ReshapeToOp
from pir.dialects.sizes import Size, known
from pir.dialects.types import ArrayType, TensorType, Type, join, type_of
from pir.passes.analysis.symbolic import Shapes, same_size
from pir.passes.autodiff.flow import reachable, sources, values_under


class Counting(Builder):
    """A simplifying builder that also makes counted loops."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, simplify=True)

    def of(self, value: SSAValue) -> Value:
        return Value(self, value)

    def repeat(
        self, count: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]], types: Sequence[Type] = ()
    ) -> list[Value]:
        """The values after `body(i, *values)` has replaced them for each `i` below `count`."""

        def trip(i: Value, *values: Value) -> list[Value]:
            results, after = body(i, *values), i + 1
            return [after < count, after, *results]

        zero = self.constant(0)
        return self.loop(count > 0, [zero, *initial], trip, [zero.type, *types] if types else ())[1:]

    def filled(self, count: Value, empty: Value, item: Value) -> Value:
        """An array that holds `item` `count` times."""
        return self.repeat(count, [empty], lambda _, to: [self.append(to, item)])[0]


class Backward(Counting, GradientBuilder):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._shapes = Shapes(module.op)
        self._holders: dict[int, tuple[SSAValue, int]] = {}
        values = list(values_under(module.body))
        for value in values:
            if block_of(value) is module.body and self.of(value).ranked:
                for axis, size in enumerate(self._shapes[value]):
                    if not known(size):
                        self._holders.setdefault(id(size), (value, axis))
        self._elements = _gradient_elements([value for value in values if isinstance(value.type, ArrayType)])

    def _sizes_of(self, x: Value) -> Sequence[Size]:
        return self._shapes[x.ssa]

    def dim(self, x: Value, axis: int) -> Value:
        """Asks a value from outside every loop where one has the same size: that needs no tape."""
        holder = self._holders.get(id(self._sizes_of(x)[self.axis(axis, x.rank)]))
        if holder is None or self.before is not None:  # the holder may come after a place in the forward pass
            return super().dim(x, axis)
        return super().dim(self.of(holder[0]), holder[1])

    # Tensors

    def unbroadcast(self, g: Value, x: Value, result: Value | None = None, skip: int = 0) -> Value:
        """`g` summed over the axes along which `x` was repeated, apart from the last `skip`.

        `result` has the shape of `g`. A dynamic size that it is not proved to share with `x` is compared in the run.
        """
        lead, axes = g.rank - x.rank, range(x.rank - skip)
        repeated = [*range(lead), *(lead + a for a in axes if x.shape[a] == 1 and g.shape[lead + a] != 1)]
        if repeated:
            g = self.squeeze(g.sum(repeated, keepdims=True), range(lead))
        for axis in axes:
            proved = result is not None and same_size(self._sizes_of(x)[axis], self._sizes_of(result)[lead + axis])
            if x.shape[axis] is None and not proved:
                g = self._summed_if_repeated(g, axis, self.dim(x, axis))
        return g

    def _summed_if_repeated(self, g: Value, axis: int, size: Value) -> Value:
        return self.branch(size == self.dim(g, axis), lambda: [g], lambda: [g.sum(axis, keepdims=True)])[0]

    def shaped_like(self, g: Value, x: Value) -> Value:
        """The elements of `g` in the form of a gradient of `x`."""
        return g.reshape(self.dims(x) if x.ranked else [-1])

    def conformed(self, g: Value, source: Value, x: Value) -> Value:
        """The gradient of `source` as that of `x`, which is the same value under another type."""
        return g if source.ranked == x.ranked else self.shaped_like(g, x)

    def detached(self, part: Value) -> Value:
        """A copy of a part of a tensor, made here and now, so that the tensor can then be updated in place."""
        copy = part + 0  # not simplified away: it changes -0.0
        return self.emit(BarrierOp, copy) if copy.rank else copy

    def zero_gradient(self, x: Value) -> Value:
        if isinstance(x.type, ArrayType):
            return self.filled(self.length(x), self.no_gradients(x), self.blank(x))
        return self.zeros(self.dims(x) if x.ranked else [self.shape(x).prod()], x.dtype)

    def add_gradients(self, first: Value, second: Value) -> Value:
        if not isinstance(first.type, ArrayType):
            return first + second
        return self.repeat(self.length(first), [first], lambda i, to: [self.update(to, i, to[i] + second[i])])[0]

    def gradient_type(self, x: Value) -> Type:
        if isinstance(x.type, ArrayType):
            element = self._element(x)
            return ArrayType(element if element.ranked else TensorType(x.dtype, [None]))
        return x.type if x.ranked else TensorType(x.dtype, [None])

    def as_gradient(self, g: Value, x: Value) -> Value:
        """The inverse of `as_output`."""
        if isinstance(x.type, ArrayType):
            empty = self.no_gradients(x)
            return self.repeat(self.length(g), [empty], lambda i, to: [self.append(to, self.stored(g[i], x))])[0]
        return g if x.ranked else g.reshape(-1)

    def as_output(self, g: Value, x: Value) -> Value:
        """The gradient of `x` in the very shape of `x`."""
        if isinstance(x.type, ArrayType):

            def add(i: Value, to: Value) -> list[Value]:
                return [self.append(to, self.as_output(self.fetched(g[i], x, x[i]), x[i]))]

            return self.repeat(self.length(x), [self.array(x.dtype)], add, [x.type])[0]
        return g if x.ranked else self.emit(ReshapeToOp, g, self.shape(x))

    # Arrays

    def _element(self, array: Value) -> TensorType:
        return self._elements[array.ssa]

    def no_gradients(self, array: Value) -> Value:
        """An empty array for gradients of the elements of `array`."""
        element = self._element(array)
        return self.array(array.dtype, element.shape if element.ranked else [None])

    def blank(self, array: Value) -> Value:
        """Zeros that stand for the gradient of any element of `array`."""
        element = self._element(array)
        return self.zeros([1 if n is None else n for n in element.shape] if element.ranked else [1], array.dtype)

    def stored(self, g: Value, array: Value) -> Value:
        """The gradient of an element of `array`, as the array's gradient holds it."""
        element = self._element(array)
        return self.narrowed(g, element) if element.ranked else g.reshape(-1)

    def fetched(self, item: Value, array: Value, x: Value) -> Value:
        """The inverse of `stored`, for the element `x`."""
        if self._element(array).ranked:
            return self.broadcast_to(item, self.dims(x))
        return self.shaped_like(self.broadcast_to(item, [self.count(x) if x.ranked else self.shape(x).prod()]), x)


def _gradient_elements(arrays: Sequence[SSAValue]) -> dict[SSAValue, TensorType]:
    """One element type for all arrays that are made from one another, since a gradient passes through them all."""
    linked = defaultdict(list)
    for array in arrays:
        for source in sources(array):
            if isinstance(source.type, ArrayType):
                linked[array].append(source)
                linked[source].append(array)
    elements: dict[SSAValue, TensorType] = {}
    for array in arrays:
        if array not in elements:
            family = reachable([array], linked.__getitem__)
            widest = functools.reduce(lambda a, b: join(a, b) or a, map(type_of, family))
            assert isinstance(widest, ArrayType)
            elements.update(dict.fromkeys(family, widest.element))
    return elements
