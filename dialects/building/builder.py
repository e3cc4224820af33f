"""NumPy-like functions that add ops. Users, importers, passes and gradients all build programs through them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import complex_dtype, part_dtype
from pir.dialects import array, conv, index, linalg, logic, math, nn, pool, shape, slicing
from pir.dialects import elementwise as ew
from pir.dialects.array import ArrayJoinOp
from pir.dialects.base import Op
from pir.dialects.building import subscript
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.graph import Graph
from pir.dialects.building.value import REFLECTED, Axes, Value
from pir.dialects.complex import ComplexOp
from pir.dialects.slicing import END
from pir.dialects.types import F32, F64, I64, ArrayType, TensorType, as_dtype
from pir.weights.encoded import EncodedArray

Slices = Mapping[int, slice]
Numbers = Sequence[int]


def _unary(cls: type[Op]) -> Callable[[Builder, Any], Value]:
    def apply(self: Builder, x: Any) -> Value:
        x = self.value(x)
        return self.emit(cls, x.floating() if issubclass(cls, math.FloatOp) else x)

    apply.__doc__ = cls.__doc__
    return apply


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, Sequence | np.ndarray | Value) and len(pair) == 2


class Builder(Graph):
    """Wherever a function takes a size or a position, it may be an int or an integer value."""

    def numpy_call(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A call of NumPy's that met a value. `pir.Builder` knows its functions, and this class only its operators."""
        if function not in REFLECTED or keywords or isinstance(args[0], Value):
            return NotImplemented
        return getattr(args[1], REFLECTED[function])(args[0])

    # Elementwise

    def promote(self, *operands: Any) -> list[Value]:
        """The operands in one dtype, by NumPy's rules: a Python number adapts to the tensors beside it."""
        items = [x if type(x) in (bool, int, float, complex) else self.value(x) for x in operands]
        dtype = np.result_type(*(x.dtype if isinstance(x, Value) else x for x in items))
        return [self.value(x, dtype).astype(dtype) for x in items]

    def promoting(self, cls: type[Op], *operands: Any) -> Value:
        return self.emit(cls, *self.promote(*operands))

    abs, sign, relu = _unary(ew.AbsOp), _unary(ew.SignOp), _unary(ew.ReluOp)
    floor, ceil, round = _unary(math.FloorOp), _unary(math.CeilOp), _unary(math.RoundOp)
    sqrt, exp, log = _unary(math.SqrtOp), _unary(math.ExpOp), _unary(math.LogOp)
    log1p, expm1 = _unary(math.Log1pOp), _unary(math.Expm1Op)
    tanh, sigmoid, erf = _unary(math.TanhOp), _unary(math.SigmoidOp), _unary(math.ErfOp)
    sin, cos, tan = _unary(math.SinOp), _unary(math.CosOp), _unary(math.TanOp)

    def maximum(self, x: Any, y: Any) -> Value:
        """The larger of each pair of elements. NaN wins."""
        return self.promoting(ew.MaxOp, x, y)

    def minimum(self, x: Any, y: Any) -> Value:
        """The smaller of each pair of elements. NaN wins."""
        return self.promoting(ew.MinOp, x, y)

    def complex(self, real: Any, imag: Any) -> Value:
        """The complex numbers with these parts."""
        parts = self.promote(real, imag)
        dtype = part_dtype(complex_dtype(parts[0].dtype))
        return self.emit(ComplexOp, *(part.astype(dtype) for part in parts))

    def clip(self, x: Any, low: Any, high: Any) -> Value:
        """`x` kept between `low` and `high`, either of which may be None."""
        x = self.value(x) if low is None else self.maximum(x, low)
        return x if high is None else self.minimum(x, high)

    def where(self, condition: Any, x: Any, y: Any) -> Value:
        """The elements of `x` where `condition` holds, and else those of `y`. Both are computed."""
        return self.emit(logic.SelectOp, condition, *self.promote(x, y))

    def check(self, x: Value, condition: Any, message: str) -> Value:
        """`x`, if all of `condition` holds; otherwise the run fails with `message`."""
        condition = self.value(condition)
        return self.emit(
            shape.CheckOp, x, (condition.all() if condition.rank else condition).astype(I64), message=message
        )

    # Sizes

    def dim(self, x: Any, axis: int) -> Value:
        """The size of one axis in the run, as an int64 value."""
        x = self.value(x)
        axis = self.axis(axis, x.rank)
        return self.emit(shape.DimOp, x, axis=axis) if x.shape[axis] is None else self.constant(x.shape[axis], I64)

    def dims(self, x: Any) -> list[Any]:
        """The size of each axis: an int where it is static, and else a value."""
        x = self.value(x)
        return [self.dim(x, axis) if size is None else size for axis, size in enumerate(x.shape)]

    def count(self, x: Any, axis: Axes = None) -> Value:
        """The number of elements along `axis`."""
        x = self.value(x)
        sizes = [self.dim(x, a) if x.shape[a] is None else x.shape[a] for a in self.axes(axis, x.rank)]
        return self.size_value(functools.reduce(operator.mul, sizes) if sizes else 1)

    def shape(self, x: Value) -> Value:
        """The sizes in the run, as an int64 vector."""
        return self.emit(shape.ShapeOp, x)

    def vector(self, sizes: Sequence[Any]) -> Value:
        """Sizes as one int64 vector."""
        if any(isinstance(size, Value) for size in sizes):
            return self.stack([self.size_value(size) for size in sizes])
        return self.constant(sizes, I64)

    def elements(self, vector: Value) -> list[Any]:
        """The elements of an integer vector of static length: an int where one is constant, and else a value."""
        if (numbers := self.known(vector)) is not None:
            return [int(n) for n in numbers.reshape(-1)]
        items = [vector] if vector.rank == 0 else list(vector if vector.rank == 1 else vector.reshape(-1))
        return [item if item.const is None else int(item.const) for item in items]

    def _sizes(self, sizes: Any) -> list[Value]:
        if isinstance(sizes, Value):
            sizes = self.elements(sizes)
        return [self.size_value(size) for size in (sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes])]

    # Making tensors

    def full(self, shape: Any, value: Any, dtype: Any = None) -> Value:
        """One value repeated. It takes no memory until something writes to it."""
        x = self.value(value, F32 if dtype is None and isinstance(value, float) else dtype)
        return self.broadcast_to(x if dtype is None else x.astype(dtype), shape)

    def zeros(self, shape: Any, dtype: Any = F32) -> Value:
        """A tensor of zeros."""
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = F32) -> Value:
        """A tensor of ones."""
        return self.full(shape, 1, dtype)

    def zeros_like(self, x: Any) -> Value:
        """Zeros of the dtype and the shape of `x`."""
        x = self.value(x)
        return self.zeros(self.dims(x), x.dtype)

    def arange(self, count: Any) -> Value:
        """The int64 vector 0, 1, ..., `count` - 1."""
        return self.emit(shape.IotaOp, self.size_value(count))

    # Shapes

    def reshape(self, x: Value, sizes: Any) -> Value:
        return self.emit(shape.ReshapeOp, x, *self._sizes(sizes))

    def broadcast_to(self, x: Any, sizes: Any) -> Value:
        """`x` repeated to fill `sizes`, by NumPy's rules. Nothing is copied."""
        return self.emit(shape.BroadcastOp, x, *self._sizes(sizes))

    def squeeze(self, x: Any, axis: int | Numbers) -> Value:
        """`x` without these axes, whose sizes must be 1."""
        x = self.value(x)
        return self.emit(shape.SqueezeOp, x, axes=self.axes(axis, x.rank))

    def unsqueeze(self, x: Any, axis: int | Numbers) -> Value:
        """`x` with new axes of size 1, at these positions of the result."""
        x = self.value(x)
        added = len(axis) if isinstance(axis, Sequence | np.ndarray) else 1
        return self.emit(shape.UnsqueezeOp, x, axes=self.axes(axis, x.rank + added))

    def transpose(self, x: Any, perm: Numbers | None = None) -> Value:
        x = self.value(x)
        perm = range(x.rank)[::-1] if perm is None else perm
        return self.emit(shape.TransposeOp, x, perm=[self.axis(axis, x.rank) for axis in perm])

    def refine(self, x: Any, sizes: Sequence[int | None]) -> Value:
        """`x` with a rank and static sizes that the run checks."""
        x = self.value(x)
        return self.narrowed(x, TensorType(x.dtype, sizes))

    def concat(self, parts: Sequence[Any], axis: int = 0) -> Value:
        """The tensors joined along an axis that they have."""
        if not parts:
            raise self.error("there is nothing to join")
        values = self.promote(*parts)
        return self.emit(slicing.ConcatOp, *values, axis=self.axis(axis, values[0].rank))

    def stack(self, parts: Sequence[Any], axis: int = 0) -> Value:
        """The tensors joined along a new axis."""
        return self.concat([self.unsqueeze(part, axis) for part in self.promote(*parts)] if parts else [], axis)

    def pad(self, x: Any, widths: Sequence[tuple[Any, Any]], value: Any = 0) -> Value:
        """`x` with a border of `value`. `widths` has a (before, after) pair for each axis."""
        x = self.value(x)
        if not isinstance(widths, Sequence | np.ndarray) or not all(_is_pair(pair) for pair in widths):
            raise self.error(f"the widths must be a (before, after) pair for each axis, not {widths!r}")
        fill = self.value(value, x.dtype).astype(x.dtype)
        return self.emit(slicing.PadOp, x, fill, *self._sizes([width for pair in widths for width in pair]))

    # Parts

    def slice_steps(self, rank: int, slices: Slices) -> slicing.Path:
        path = []
        for axis, part in sorted(((self.axis(axis, rank), part) for axis, part in slices.items()), key=lambda x: x[0]):
            step, bounds = 1 if part.step is None else part.step, []
            for bound, forward, backward in ((part.start, 0, END), (part.stop, END, -END)):
                if bound is None and isinstance(step, Value):
                    bound = self.where(step > 0, forward, backward)
                elif bound is None:
                    bound = forward if self.integer(step) > 0 else backward
                bounds.append(bound)
            path.append(slicing.Step(axis, self._sizes([*bounds, step])))
        return path

    def slice(self, x: Any, slices: Slices) -> Value:
        """`x` with a Python slice applied to each axis in `slices`."""
        x = self.value(x)
        path = self.slice_steps(x.rank, slices) if slices else []
        bounds = [bound for step in path for bound in step.numbers]
        return self.emit(slicing.SliceOp, x, *bounds, axes=[step.axis for step in path]) if path else x

    def set_slice(self, x: Any, slices: Slices, update: Value) -> Value:
        x = self.value(x)
        return slicing.with_part(self, x, self.slice_steps(x.rank, slices), update)

    def index(self, x: Any, position: Any, axis: int = 0) -> Value:
        x = self.value(x)
        return self.emit(slicing.IndexOp, x, self.size_value(position), axis=self.axis(axis, x.rank))

    def _indices(self, indices: Sequence[Any]) -> list[Value]:
        return [self.signed(i) if i.dtype.kind == "u" else i for i in map(self.value, indices)]

    def gather(self, x: Any, indices: Sequence[Any], axis: int = 0) -> Value:
        """`x[:, ..., i, j, ...]`, with one of `indices` for each axis from `axis` on."""
        x = self.value(x)
        return self.emit(index.GatherOp, x, *self._indices(indices), axis=self.axis(axis, x.rank))

    def scatter(self, x: Any, indices: Sequence[Any], updates: Any, axis: int = 0, mode: str = "set") -> Value:
        """`x` with the elements that `gather` would pick set to `updates`, or combined by add, mul, max or min."""
        x = self.value(x)
        updates = self.value(updates, x.dtype)
        return self.emit(index.ScatterOp, x, updates, *self._indices(indices), axis=self.axis(axis, x.rank), mode=mode)

    def subscript(self, x: Value, key: Any) -> Value:
        if isinstance(x.type, ArrayType):
            return self.emit(array.ArrayReadOp, x, self.size_value(key))
        return subscript.read(self, x, key)

    def update(self, x: Any, key: Any, value: Any) -> Value:
        """`x` with `x[key]` replaced by `value`. Write slices in `key` with `np.s_`."""
        x = self.value(x)
        if isinstance(x.type, ArrayType):
            return self.emit(array.ArrayWriteOp, x, self.value(value, x.dtype), self.size_value(key))
        return subscript.write(self, x, key, value)

    def nonzero(self, x: Any) -> list[Value]:
        """The coordinates of the elements that are not zero: one vector for each axis."""
        x = self.value(x)
        mask = x.astype(bool)
        rest, coordinates = self.emit(index.NonZeroOp, mask, mask.sum()), []
        for size in reversed(self.dims(x)[1:]):
            size = self.maximum(size, 1) if isinstance(size, Value) else max(size, 1)
            # Exact below 2**52 elements. Floats are divided in vectors, and integers one at a time.
            quotient = ((rest.astype(F64) + 0.5) / size).astype(I64)
            coordinates.append(rest - quotient * size)
            rest = quotient
        return [rest, *coordinates[::-1]]

    # Layers

    def matmul(self, x: Any, y: Any) -> Value:
        if isinstance(y, EncodedArray):
            return EncodedValue.of(self, y).after(self.value(x))
        if isinstance(x, EncodedArray):
            return EncodedValue.of(self, x).before(self.value(y))
        x, y = self.promote(x, y)
        if y.rank == 1:
            return self.squeeze(self.matmul(x, self.unsqueeze(y, 1)), -1)
        if x.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(x, 0), y), -2)
        return self.emit(linalg.MatMulOp, x, y)

    def _window(
        self, x: Value, strides: int | Numbers, pads: int | Numbers, dilations: int | Numbers
    ) -> dict[str, Any]:
        rank = x.rank - 2
        pads = self._per_axis(pads, rank)
        return {
            "strides": self._per_axis(strides, rank),
            "dilations": self._per_axis(dilations, rank),
            "pads": pads * 2 if len(pads) == rank else pads,
        }

    def _per_axis(self, numbers: int | Numbers, rank: int) -> list[int]:
        return [self.integer(n) for n in (numbers if isinstance(numbers, Sequence | np.ndarray) else [numbers] * rank)]

    def conv(
        self,
        x: Any,
        filters: Any,
        strides: int | Numbers = 1,
        pads: int | Numbers = 0,
        dilations: int | Numbers = 1,
        groups: int = 1,
    ) -> Value:
        """Convolves `[n, c, *spatial]` with filters of `[f, c / groups, *window]`.

        `pads` has a number for each axis, or else all those before the data and then all those after it.
        """
        x = self.value(x)
        return self.emit(conv.ConvOp, x, filters, groups=groups, **self._window(x, strides, pads, dilations))

    def max_pool(
        self,
        x: Any,
        kernel: int | Numbers,
        strides: int | Numbers = 1,
        pads: int | Numbers = 0,
        dilations: int | Numbers = 1,
        ceil: bool = False,
    ) -> Value:
        """The maximum of each window of `[n, c, *spatial]`. With `ceil`, a last window may hang over the end."""
        x = self.value(x)
        kernel = self._per_axis(kernel, x.rank - 2)
        return self.emit(pool.MaxPoolOp, x, kernel=kernel, ceil=ceil, **self._window(x, strides, pads, dilations))

    def sum_pool(
        self,
        x: Any,
        kernel: int | Numbers,
        strides: int | Numbers = 1,
        pads: int | Numbers = 0,
        dilations: int | Numbers = 1,
        ceil: bool = False,
    ) -> Value:
        """The sum of each window of `[n, c, *spatial]`. The arguments are those of `max_pool`."""
        x = self.value(x)
        kernel = self._per_axis(kernel, x.rank - 2)
        return self.emit(pool.SumPoolOp, x, kernel=kernel, ceil=ceil, **self._window(x, strides, pads, dilations))

    def softmax(self, x: Any, axis: Axes = -1) -> Value:
        """`exp(x)` divided by its sum along `axis`, without overflow."""
        x = self.value(x)
        return self.emit(nn.SoftmaxOp, x, axes=self.axes(axis, x.rank))

    def log_softmax(self, x: Any, axis: Axes = -1) -> Value:
        """The logarithm of `softmax`, without overflow."""
        x = self.value(x)
        return self.emit(nn.LogSoftmaxOp, x, axes=self.axes(axis, x.rank))

    def normalize(self, x: Any, axis: Axes = -1, epsilon: float = 1e-5) -> Value:
        """Zero mean and unit variance along `axis`: layer norm, or batch norm in training, before scale and shift."""
        x = self.value(x)
        return self.emit(nn.NormalizeOp, x, axes=self.axes(axis, x.rank), epsilon=float(epsilon))

    # Tensor arrays

    def array(self, dtype: Any, shape: Sequence[int | None] | None = None) -> Value:
        """An empty tensor array. Without `shape`, the elements' shape follows from what is put in."""
        dtype = as_dtype(dtype)
        return self.emit(array.ArrayCreateOp, type=ArrayType(dtype if shape is None else TensorType(dtype, shape)))

    def append(self, items: Value, x: Any) -> Value:
        """The tensor array with `x` as one more element."""
        return self.emit(array.ArrayAppendOp, items, self.value(x, items.dtype))

    def pop(self, items: Value, position: Any = None) -> tuple[Value, Value]:
        """The array without its last element, or the one at `position`; and that element."""
        rest, x = self.emit_all(array.ArrayPopOp, items, *([] if position is None else [self.size_value(position)]))
        return rest, x

    def length(self, items: Value) -> Value:
        """The number of elements in a tensor array."""
        return self.emit(array.ArrayLengthOp, items)

    def array_stack(self, items: Value, axis: int = 0) -> Value:
        """The elements of a tensor array, joined along a new axis."""
        return self._join(array.ArrayStackOp, items, axis)

    def array_concat(self, items: Value, axis: int = 0) -> Value:
        """The elements of a tensor array, joined along an axis that they have."""
        return self._join(array.ArrayConcatOp, items, axis)

    def _join(self, cls: type[ArrayJoinOp], items: Value, axis: int) -> Value:
        if axis < 0 and isinstance(items.type, ArrayType):
            axis = self.axis(axis, len(items.type.element.shape) + cls.STACKS)
        return self.emit(cls, items, axis=axis)
