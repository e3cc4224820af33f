"""What an op's `vjp` is given to build with. Autodiff implements it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import Type


class GradientBuilder(Builder):
    def repeat(
        self, count: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]], types: Sequence[Type] = ()
    ) -> list[Value]:
        """A counted loop, whose body takes the trip's number and then the loop values."""
        raise NotImplementedError

    def unbroadcast(self, g: Value, x: Value, result: Value | None = None, skip: int = 0) -> Value:
        """Sums `g` down to the shape of `x`, leaving the last `skip` axes alone."""
        raise NotImplementedError

    def shaped_like(self, g: Value, x: Value) -> Value:
        """Reshapes `g` to be a gradient of `x`."""
        raise NotImplementedError

    def conformed(self, g: Value, source: Value, x: Value) -> Value:
        """Turns a gradient of `source` into one of `x`, which differs from it only in its type."""
        raise NotImplementedError

    def detached(self, part: Value) -> Value:
        """A copy of a view, so that what it views can be updated in place."""
        raise NotImplementedError

    # The gradient of an array is an array, whose elements have a form that autodiff chooses.

    def no_gradients(self, array: Value) -> Value:
        """An empty array for the gradients of the elements of `array`."""
        raise NotImplementedError

    def blank(self, array: Value) -> Value:
        """An element that stands for zero."""
        raise NotImplementedError

    def stored(self, g: Value, array: Value) -> Value:
        """A gradient as an element."""
        raise NotImplementedError

    def fetched(self, item: Value, array: Value, x: Value) -> Value:
        """An element as the gradient of `x`."""
        raise NotImplementedError
