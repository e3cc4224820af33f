"""Says what a gradient is, where the program's own ops would give another."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pir.base.dtypes import is_inexact
from pir.base.ports import show_shape
from pir.building.builder import Builder
from pir.building.tracing import builder_of, filled, mapped, run_on_values, values_in
from pir.dialects.building.value import Value
from pir.dialects.overrides import CustomGradientOp, IncomingOp, StopGradientOp
from pir.errors import InputError


def stop_gradient(x: Any) -> Any:
    """A copy of `x` that counts as a constant in every gradient. `x` may be a tuple, a list or a dict of tensors."""
    return mapped(_stopped, x)


def _stopped(x: Any) -> Any:
    if isinstance(x, Value):
        return x.builder.emit(StopGradientOp, x) if is_inexact(x.dtype) else x
    return x.copy() if isinstance(x, np.ndarray) else np.asarray(x)[()]


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Any]], CustomGradient]:
    """A decorator that gives a function the gradients `rule(g, result, *arguments)`: a list with one for each argument.

    `g` is the gradient of the result. None in the list stands for zero.
    """
    if not callable(rule):
        raise InputError(f"custom_gradient takes a function (g, result, *arguments), not a {type(rule).__name__}")
    return functools.partial(CustomGradient, rule=rule)


class CustomGradient:
    def __init__(self, function: Callable[..., Any], rule: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError("custom_gradient(rule) is a decorator: write @pir.custom_gradient(rule) above a function")
        functools.update_wrapper(self, function, updated=())
        self._function, self._rule = function, rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (b := builder_of(args, kwargs)) is None:
            return self._function(*args, **kwargs)
        with b.located(b.place):
            try:
                bound = inspect.signature(self._function).bind(*args, **kwargs)
            except TypeError as error:
                raise InputError(str(error)) from None
            bound.apply_defaults()
            return self._traced(b, bound.args, bound.kwargs)

    def _traced(self, b: Builder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def held(x: Any) -> Any:
            return _stopped(x) if isinstance(x, Value) else x

        result = run_on_values(b, self._function, *mapped(held, args), **kwargs)
        if not any(is_inexact(x.dtype) for x in values_in(args)):
            return result
        outputs = list(values_in(result := mapped(b.value, result)))
        never, *incoming = b.emit_all(IncomingOp, *outputs)
        variables: list[Value] = []

        def backward() -> list[Value]:
            g, out = filled(result, incoming[: len(outputs)]), filled(result, incoming[len(outputs) :])
            gradients = run_on_values(b, self._rule, g, out, *args, **kwargs)
            if not isinstance(gradients, tuple | list):
                gradients = [gradients]
            pairs = list(_paired(args, gradients, "arguments"))
            variables.extend(x for x, _ in pairs)
            return [_fitted(b, g, x) for x, g in pairs]

        gradients = b.branch(never, backward, lambda: variables)
        return filled(result, b.emit_all(CustomGradientOp, never, *outputs, *variables, *gradients, count=len(outputs)))


def _paired(x: Any, g: Any, what: str) -> Iterator[tuple[Value, Any]]:
    """Each floating-point value in `x` that `g` has a gradient for, and that gradient."""
    if g is None or not any(is_inexact(value.dtype) for value in values_in(x)):
        return
    if isinstance(x, Value):
        yield x, g
    elif isinstance(x, Mapping):
        if not isinstance(g, Mapping) or g.keys() != x.keys():
            raise InputError(
                f"the rule of a custom gradient must give a dict with the keys {list(x)} for that argument"
            )
        for key in x:
            yield from _paired(x[key], g[key], "items")
    elif not isinstance(g, tuple | list) or len(g) != len(x):
        raise InputError(f"the rule of a custom gradient must give a gradient, or None, for each of {len(x)} {what}")
    else:
        for pair in zip(x, g, strict=True):
            yield from _paired(*pair, "items")


def _fitted(b: Builder, gradient: Any, x: Value) -> Value:
    """`gradient` in the dtype and the shape of `x`, to which it must broadcast."""
    g = b.value(gradient, x.dtype).astype(x.dtype)
    sizes = zip(reversed(g.shape), reversed(x.shape), strict=False)
    if g.rank > x.rank or any(n not in (None, 1, m) and m is not None for n, m in sizes):
        shapes = f"{show_shape(g.shape)} for an argument of shape {show_shape(x.shape)}"
        raise InputError(f"the rule of a custom gradient gives the shape {shapes}")
    return b.narrowed(b.broadcast_to(g, b.dims(x)), x.type)
