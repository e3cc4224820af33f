"""Arithmetic on sizes, so that an op states its shape rule once.

An op's `infer` is written against `Sizes`. The verifier runs it on integers and `UNKNOWN`, the interpreter on
integers, the symbolic analysis on symbols, and the native compiler on registers, where each check becomes code.
A size supports `+ - * // %` and the comparisons; a condition supports `&` and `|`. Never branch on one in Python.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from pir.base.symbols import N
from pir.dialects.types import MAX_RANK, DType, TensorType
from pir.errors import VerifyError, describe

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Size = Any
"""In an op's rule, which serves every kind of `Sizes`: an int, or what stands there for a number that is not known."""


class Unknown:
    """A number or condition that is known only in a run. Any arithmetic on it is unknown too."""

    def _absorb(self, *_: Any) -> Any:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __and__ = __rand__ = __or__ = __ror__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _absorb
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("a shape rule must not branch on a size: use Sizes.select or Sizes.require")

    def __repr__(self) -> str:
        return "?"


UNKNOWN: Size = Unknown()


def known(size: object) -> TypeIs[int]:
    return isinstance(size, int)


def is_(size: object, number: int) -> bool:
    """Whether `size` is known to be `number`."""
    return isinstance(size, int) and size == number


class Spec(NamedTuple):
    """What a shape rule knows of a tensor."""

    shape: tuple[Size, ...]
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @staticmethod
    def of(type_: TensorType) -> Spec:
        if type_.size is not None:
            return Spec(type_.shape, type_.dtype)
        return Spec(tuple(UNKNOWN if n is None else n for n in type_.shape), type_.dtype)

    def type(self) -> TensorType:
        if self.rank > MAX_RANK:
            raise VerifyError(f"rank {self.rank} is past the limit of {MAX_RANK}")
        return TensorType(self.dtype, (n if known(n) else None for n in self.shape))


class Sizes(Generic[N]):
    """Decides what can be decided on integers. Subclasses give a meaning to the unknown cases, which are `N`s."""

    def __init__(self) -> None:
        self.undecided = False
        """Whether some check was left for the run."""
        self.op: Any = None
        """The op whose rule is running, for a subclass that keeps checks for later."""

    def require(self, condition: int | N, message: str, *details: object) -> None:
        """Fails with `message`, whose `{}` are filled from `details`, unless `condition` holds."""
        if not isinstance(condition, int):
            self.defer(condition, message, details)
        elif not condition:
            raise VerifyError(describe(message, details))

    def defer(self, condition: N, message: str, details: Sequence[object]) -> None:
        self.undecided = True

    def choose(self, condition: N, a: int | N, b: int | N) -> int | N:
        return UNKNOWN

    def select(self, condition: int | N, a: int | N, b: int | N) -> int | N:
        if isinstance(condition, int):
            return a if condition else b
        return a if known(a) and is_(b, a) else self.choose(condition, a, b)

    def min(self, a: int | N, b: int | N) -> int | N:
        return self.select(a < b, a, b)

    def max(self, a: int | N, b: int | N) -> int | N:
        return self.select(a > b, a, b)

    def product(self, sizes: Iterable[int | N]) -> int | N:
        return math.prod(sizes)

    def same(self, a: int | N, b: int | N, message: str, *details: object) -> int | N:
        """The size that `a` and `b` must both be."""
        self.require(a == b, message, *details)
        return b if known(b) else a

    def stretch(self, a: int | N, b: int | N) -> int | N:
        """The broadcast of two sizes, neither of them known."""
        return self.select(a == 1, b, a)

    def broadcast(self, *shapes: Sequence[int | N]) -> tuple[int | N, ...]:
        if all(type(n) is int for shape in shapes for n in shape):
            if len(distinct := {tuple(shape) for shape in shapes if shape}) <= 1:  # the usual case
                return distinct.pop() if distinct else ()
        rank = max(map(len, shapes), default=0)
        result: list[int | N] = [1] * rank
        message = "shapes " + " and ".join(["{}"] * len(shapes)) + " do not broadcast"
        for shape in shapes:
            for axis, b in enumerate(shape, rank - len(shape)):
                a = result[axis]
                if is_(a, 1) or is_(b, 1):
                    result[axis] = b if is_(a, 1) else a
                    continue
                self.require((a == b) | (a == 1) | (b == 1), message, *shapes)
                result[axis] = a if known(a) else b if known(b) else self.stretch(a, b)
        return tuple(result)

    def fits(self, shape: Sequence[int | N], target: Sequence[int | N]) -> None:
        """Requires that `shape` broadcasts to exactly `target`."""
        message = "shape {} does not broadcast to {}"
        self.require(len(shape) <= len(target), message, shape, target)
        for a, b in zip(reversed(shape), reversed(target), strict=False):
            if not is_(a, 1):
                self.require((a == b) | (a == 1), message, shape, target)

    def position(self, index: int | N, length: int | N, what: str) -> int | N:
        """`index`, counted from the end if negative, which must lie within `length`."""
        inside = (index >= -length) & (index < length)
        self.require(inside, out_of_range(what), index, length)
        return self.select(index < 0, index + length, index)


def out_of_range(what: str) -> str:
    """The message for an index and a length."""
    return "index {} is out of range for " + what + " {}"


def dense_strides(shape: Sequence[int | N], order: Sequence[int] | None = None) -> tuple[int | N, ...]:
    """Strides, in elements, with no gaps. `order` lists the axes from slowest to fastest; by default, row-major."""
    strides: list[int | N] = [0] * len(shape)
    step: int | N = 1
    axes = list(range(len(shape)) if order is None else order)
    while axes:
        axis = axes.pop()
        strides[axis] = step
        step = step * shape[axis] if axes else step
    return tuple(strides)
