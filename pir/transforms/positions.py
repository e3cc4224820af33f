"""Derivatives with respect to arguments that are chosen by position. They give the derivative itself, and no list."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pir.base.ports import is_position
from pir.building.builder import Builder
from pir.building.tracing import values_in
from pir.errors import InputError
from pir.transforms.gradient_functions import check_parameter, gradients_of
from pir.transforms.staging import Derivative, Function, add_defaults, call, variables_in

Chosen = int | str | Sequence[int | str]
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class ByPosition(Derivative):
    """`wrt` is a position or a name. A sequence of them stands for a tuple of those arguments."""

    def __init__(self, function: Function, wrt: Chosen, prefix: str) -> None:
        if not callable(function):
            raise InputError(f"a derivative takes a function, not a {type(function).__name__}")
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            signature = _ANY_ARGUMENTS
        super().__init__(function, signature, prefix)
        self._is_single = not isinstance(wrt, tuple | list | range)
        chosen: list[Any] = [wrt] if self._is_single else list(wrt)  # type: ignore[arg-type]
        if not chosen or not all(isinstance(x, str) or (is_position(x) and x >= 0) for x in chosen):
            raise InputError(f"wrt must be the position of an argument, from 0 up, or a tuple of them, not {wrt!r}")
        self._chosen = [_place(signature, x) for x in chosen]
        if len(set(self._chosen)) < len(chosen):
            raise InputError(f"wrt has an argument twice: {wrt!r}")

    def _traced(self, b: Builder, bound: inspect.BoundArguments) -> Any:
        if not _places(bound).keys() >= set(self._chosen):
            add_defaults(b, bound)
        given, count = _places(bound), len(bound.args)
        for place in self._chosen:
            if place not in given:
                raise InputError(f"wrt is {place!r}, but the call has no such argument")
        variables = tuple(variables_in(b, f"argument {place!r}", given[place]) for place in self._chosen)
        if not list(values_in(variables)):
            raise InputError(f"there is no tensor in argument {', '.join(map(repr, self._chosen))}")

        def run(values: Any) -> Any:
            every = given | dict(zip(self._chosen, [values] if self._is_single else values, strict=True))
            return call(b, self._function, [every[i] for i in range(count)], {key: every[key] for key in bound.kwargs})

        return self._derived(b, run, variables[0] if self._is_single else variables)

    def _derived(self, b: Builder, run: Callable[[Any], Any], variables: Any) -> Any:
        """The derivative of `run(variables)`."""
        raise NotImplementedError


def _place(signature: inspect.Signature, chosen: Any) -> int | str:
    """A position, for a parameter that has one."""
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    if not isinstance(chosen, str):
        if chosen >= count and inspect.Parameter.VAR_POSITIONAL not in kinds:
            raise InputError(f"wrt is {chosen}, but the function takes {count} positional arguments, counted from 0")
        return int(chosen)
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        check_parameter(signature, chosen)
    names = list(signature.parameters)[:count]
    return names.index(chosen) if chosen in names else chosen


def _places(bound: inspect.BoundArguments) -> dict[int | str, Any]:
    return dict([*enumerate(bound.args), *bound.kwargs.items()])


class PositionalGradient(ByPosition):
    """Gives the gradient. With `value` it gives a tuple: the loss, the gradient, and with `others` the other results."""

    def __init__(self, function: Function, wrt: Chosen, value: bool, others: bool) -> None:
        super().__init__(function, wrt, "value_and_grad" if value else "grad")
        self._value, self._others = value, others

    def _derived(self, b: Builder, run: Callable[[Any], Any], variables: Any) -> Any:
        loss, gradient, others = gradients_of(b, run, variables, self._value, self._others)
        return (*loss, gradient, *others) if self._value else gradient
