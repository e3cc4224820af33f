"""The builder's handle on a value, with NumPy's operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from xdsl.ir import SSAValue

from pir.base.dtypes import is_complex, is_inexact
from pir.dialects import elementwise as ew
from pir.dialects import logic, reduce, sorting
from pir.dialects.base import Op
from pir.dialects.complex import ConjugateOp, ImagOp, RealOp
from pir.dialects.constant import constant_of
from pir.dialects.types import F64, DType, Shape, TensorType, Type, as_dtype, tensor_type, type_of
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder

Axes = int | Sequence[int] | None
Method = TypeVar("Method", bound=Callable[..., Any])
_ON_BOOLS: dict[type[Op], type[Op]] = {ew.AddOp: logic.OrOp, ew.MulOp: logic.AndOp}


REFLECTED: dict[Any, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.divmod: "__rdivmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
"""`array + value` arrives as `np.add(array, value)`. These are the value's own operators for such calls."""


def _operator(cls: type[ew.ElementwiseOp], swapped: bool = False) -> Any:
    def apply(self: Value, other: Any) -> Value:
        x = self
        if issubclass(cls, logic.CompareOp) and type(other) is int and x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            if not limits.min <= other <= limits.max:  # every element compares as 0 does
                x, other = self.builder.zeros(self.builder.dims(x), np.int8), 1 if other > 0 else -1
        operands = self.builder.promote(*((other, x) if swapped else (x, other)))
        return self.builder.emit(_ON_BOOLS.get(cls, cls) if operands[0].dtype.kind == "b" else cls, *operands)

    return apply


def _numpy_method(name: str) -> Callable[..., Any]:
    def call(self: Value, *args: Any, **keywords: Any) -> Any:
        return self.builder.numpy_call(getattr(np.ndarray, name), (self, *args), keywords)

    return call


def _or_numpy(method: Method) -> Method:
    """A call with arguments that only NumPy's method of this name has, such as a dtype, goes to that."""
    own, numpy = inspect.signature(method).parameters.keys(), _numpy_method(method.__name__)

    @functools.wraps(method)
    def call(self: Value, *args: Any, **keywords: Any) -> Any:
        foreign = not own >= keywords.keys() or (len(args) > 1 and isinstance(args[1], type | str | np.dtype))
        return (numpy if foreign else method)(self, *args, **keywords)

    return cast(Method, call)


class Value:
    """A tensor or a tensor array in a program that is being built."""

    __slots__ = ("builder", "ssa")
    weak = False
    """Whether it stands for a Python number, which adapts to the arrays beside it in NumPy's functions."""

    def __init__(self, builder: Builder, ssa: SSAValue) -> None:
        self.builder, self.ssa = builder, ssa

    @property
    def type(self) -> Type:
        return type_of(self.ssa)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """The sizes that are known now; None for the others."""
        try:
            return tensor_type(self.ssa).shape
        except VerifyError as error:
            raise error.at(self.builder.place) from None

    @property
    def rank(self) -> int:
        return len(self.shape)

    ndim = rank

    @property
    def ranked(self) -> bool:
        return isinstance(self.type, TensorType) and self.type.ranked

    @property
    def size(self) -> int | None:
        try:
            return tensor_type(self.ssa).size
        except VerifyError as error:
            raise error.at(self.builder.place) from None

    @property
    def op(self) -> Op | None:
        return self.ssa.owner if isinstance(self.ssa.owner, Op) else None

    def source(self, index: int) -> Value:
        """An operand of the op that makes this value."""
        assert self.op is not None
        return Value(self.builder, self.op.operands[index])

    @property
    def const(self) -> np.ndarray | None:
        """The elements, if this is a `pir.constant`."""
        return constant_of(self.ssa)

    def __repr__(self) -> str:
        return f"<pir.Value {self.type}>"

    def __bool__(self) -> bool:
        raise self.builder.error(
            "a value has no truth until the run: write the function under pir.jit, or use Builder.if_, while_ or where, and & | ~"
        )

    def _has_no_elements(self, *_: Any, **__: Any) -> Any:
        raise self.builder.error(
            "a value has no elements until the run: write the function under pir.jit, or use the builder's functions, such as while_"
        )

    __array__ = __complex__ = __float__ = __int__ = __index__ = _has_no_elements

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return self.builder.numpy_call(ufunc if method == "__call__" else getattr(ufunc, method), operands, keywords)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return self.builder.numpy_call(function, args, keywords)

    def __len__(self) -> int:
        if not self.rank or self.shape[0] is None:
            raise self.builder.error(f"a {self.type} has no fixed length: use Builder.dim")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Value:
        return self.builder.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise self.builder.error("a value never changes: write x = b.update(x, key, value)")

    __add__, __radd__ = _operator(ew.AddOp), _operator(ew.AddOp, True)
    __sub__, __rsub__ = _operator(ew.SubOp), _operator(ew.SubOp, True)
    __mul__, __rmul__ = _operator(ew.MulOp), _operator(ew.MulOp, True)
    __floordiv__, __rfloordiv__ = _operator(ew.FloorDivOp), _operator(ew.FloorDivOp, True)
    __mod__, __rmod__ = _operator(ew.ModOp), _operator(ew.ModOp, True)
    __rpow__ = _operator(ew.PowOp, True)
    __and__, __rand__ = _operator(logic.AndOp), _operator(logic.AndOp, True)
    __or__, __ror__ = _operator(logic.OrOp), _operator(logic.OrOp, True)
    __xor__, __rxor__ = _operator(logic.XorOp), _operator(logic.XorOp, True)
    __lshift__, __rlshift__ = _operator(logic.ShiftLeftOp), _operator(logic.ShiftLeftOp, True)
    __rshift__, __rrshift__ = _operator(logic.ShiftRightOp), _operator(logic.ShiftRightOp, True)
    __lt__, __le__ = _operator(logic.LessOp), _operator(logic.LessEqualOp)
    __gt__, __ge__ = _operator(logic.GreaterOp), _operator(logic.GreaterEqualOp)
    __eq__: Any = _operator(logic.EqualOp)
    __ne__: Any = _operator(logic.NotEqualOp)
    __hash__: Any = None

    def __truediv__(self, other: Any) -> Value:
        x, y = self.builder.promote(self, other)
        return self.builder.emit(ew.DivOp, x.floating(), y.floating())

    def __rtruediv__(self, other: Any) -> Value:
        x, y = self.builder.promote(other, self)
        return x / y

    def __pow__(self, other: Any) -> Value:
        if type(other) is float and other == 0.5:  # as on an array
            return self.builder.sqrt(self)
        return self.builder.promoting(ew.PowOp, self, other)

    def __matmul__(self, other: Any) -> Value:
        return self.builder.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return self.builder.matmul(other, self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return self.builder.emit(ew.NegOp, self)

    def __abs__(self) -> Value:
        return self.builder.emit(ew.AbsOp, self)

    def __invert__(self) -> Value:
        return self.builder.emit(logic.NotOp, self)

    @_or_numpy
    def astype(self, dtype: Any) -> Value:
        try:
            dtype = as_dtype(dtype)
        except VerifyError as error:
            raise error.at(self.builder.place) from None
        return self if dtype == self.dtype else self.builder.emit(ew.CastOp, self, to=dtype)

    def floating(self) -> Value:
        """The value itself if it is floating-point or complex, or else as float64."""
        return self if is_inexact(self.dtype) else self.astype(F64)

    @property
    def real(self) -> Value:
        return self.builder.emit(RealOp, self) if is_complex(self.dtype) else self

    @property
    def imag(self) -> Value:
        return self.builder.emit(ImagOp, self) if is_complex(self.dtype) else self.builder.zeros_like(self)

    def conjugate(self) -> Value:
        return self.builder.emit(ConjugateOp, self) if is_complex(self.dtype) else self

    conj = conjugate

    @_or_numpy
    def reshape(self, *shape: Any) -> Value:
        return self.builder.reshape(self, shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)

    def transpose(self, *perm: Any) -> Value:
        return self.builder.transpose(
            self, perm[0] if len(perm) == 1 and isinstance(perm[0], Sequence) else perm or None
        )

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def mT(self) -> Value:
        return self.transpose([*range(self.rank - 2), -1, -2])

    def _reduce(self, cls: Any, axis: Axes, keepdims: bool) -> Value:
        return self.builder.emit(cls, self, axes=self.builder.axes(axis, self.rank), keepdims=bool(keepdims))

    def _counted(self) -> Value:
        return self.astype(np.int64) if self.dtype.kind == "b" else self

    @_or_numpy
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        """The sum, in the value's own dtype; bools are counted as int64."""
        return self._counted()._reduce(reduce.ReduceSumOp, axis, keepdims)

    @_or_numpy
    def prod(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._counted()._reduce(reduce.ReduceProdOp, axis, keepdims)

    @_or_numpy
    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduce(reduce.ReduceMaxOp, axis, keepdims)

    @_or_numpy
    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self._reduce(reduce.ReduceMinOp, axis, keepdims)

    @_or_numpy
    def any(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.astype(bool).max(axis, keepdims)

    @_or_numpy
    def all(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.astype(bool).min(axis, keepdims)

    @_or_numpy
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        x = self.floating()
        wide = x.astype(reduce.wide_dtype(x.dtype))
        count = self.builder.count(self, axis).astype(wide.dtype)
        return (wide.sum(axis, keepdims) / count).astype(x.dtype)

    def _along(self, cls: Any, axis: int | None, **settings: Any) -> Value:
        x = self.reshape(-1) if axis is None else self
        return self.builder.emit(cls, x, axis=self.builder.axis(axis or 0, x.rank), **settings)

    @_or_numpy
    def argmax(self, axis: int | None = None) -> Value:
        return self._along(reduce.ArgMaxOp, axis)

    @_or_numpy
    def argmin(self, axis: int | None = None) -> Value:
        return self._along(reduce.ArgMinOp, axis)

    @_or_numpy
    def cumsum(self, axis: int | None = None) -> Value:
        return self._counted()._along(reduce.CumSumOp, axis)

    @_or_numpy
    def argsort(self, axis: int | None = -1, descending: bool = False) -> Value:
        return self._along(sorting.ArgSortOp, axis, descending=descending)

    std, var, cumprod, trace = map(_numpy_method, ("std", "var", "cumprod", "trace"))
    clip, round, dot, copy = map(_numpy_method, ("clip", "round", "dot", "copy"))
    ravel, flatten, squeeze, swapaxes = map(_numpy_method, ("ravel", "flatten", "squeeze", "swapaxes"))
    take, repeat, diagonal = map(_numpy_method, ("take", "repeat", "diagonal"))
    nonzero, searchsorted = map(_numpy_method, ("nonzero", "searchsorted"))
    sort, fill = map(_numpy_method, ("sort", "fill"))  # these would write in place, and are refused by name
