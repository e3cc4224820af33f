"""`pir.vmap`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pir.building import lanes
from pir.building.builder import Builder
from pir.building.tracing import builder_of, filled, mapped, run_on_values, values_in
from pir.capture import JitFunction, Refusal, jit
from pir.dialects.building.mapping import map_lanes
from pir.dialects.building.value import Value
from pir.dialects.maps import UNEQUAL_LANES
from pir.dialects.program import Program
from pir.errors import InputError, RunError
from pir.executor.runtime.foreign import host_array
from pir.transforms.staging import Derivative, innermost, options_of


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> MappedFunction:
    """Gives a function that calls `function` on each slice of its arguments, and stacks the results, as a loop would.

    `in_axes` is the axis to go along, or None to share an argument; or a tuple with one of these for each positional
    argument, which may go on into that argument's tuples, lists and dicts. `out_axes` says where the new axis goes.

    The map of a jit function or of a derivative is compiled, and so is any map inside a jit function. Its calls then run
    on threads, in SIMD or as one batch. Otherwise Python runs the loop, so put `pir.jit` around the map of a plain function:

        scaled = pir.jit(pir.vmap(lambda row, scale: row.max() * scale, in_axes=(0, None)))
        assert scaled(np.array([[1.0, 2.0], [4.0, 3.0]]), 10).tolist() == [20, 40]
    """
    if not callable(function):
        raise InputError(f"vmap takes a function, not a {type(function).__name__}")
    return MappedFunction(function, mapped(_axis, in_axes), mapped(_axis, out_axes))


def _axis(axis: Any) -> int | None:
    if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
        raise InputError(f"an axis of vmap is an int that is known before the run, or None, and not {axis!r}")
    return None if axis is None else int(axis)


def _is_compiled(function: Any) -> bool:
    if isinstance(function, MappedFunction):
        return _is_compiled(function.function)
    return isinstance(function, JitFunction | Derivative)


class MappedFunction(lanes.Mapped):
    """On plain arrays, it is compiled as a whole if its function would be compiled. Otherwise Python runs the loop."""

    def __init__(self, function: Any, in_axes: Any, out_axes: Any) -> None:
        super().__init__(function, in_axes, out_axes)
        self.__name__, self.__doc__ = f"vmap_{getattr(function, '__name__', 'function')}", function.__doc__
        self.options: dict[str, Any] = options_of(function)
        self.__pir_source__ = innermost(function)

    @property
    def __signature__(self) -> inspect.Signature:
        """What follows the entries of `in_axes` is keyword-only, so that binding a call leaves its keywords such."""
        signature, kinds = inspect.signature(self.function), inspect.Parameter
        parameters = list(signature.parameters.values())
        if not isinstance(self.in_axes, tuple | list) or any(p.kind is kinds.VAR_POSITIONAL for p in parameters):
            return signature
        later = [p for p in parameters[len(self.in_axes) :] if p.kind is kinds.POSITIONAL_OR_KEYWORD]
        if later:
            start = parameters.index(later[0])
            surplus = kinds("_without_axes", kinds.VAR_POSITIONAL)  # for `arguments` to refuse
            parameters[start : start + len(later)] = [surplus, *(p.replace(kind=kinds.KEYWORD_ONLY) for p in later)]
        return signature.replace(parameters=parameters)

    @functools.cached_property
    def _compiled(self) -> JitFunction:
        return jit(MappedFunction(self.function, self.in_axes, self.out_axes), **self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFunction, (self.function, self.in_axes, self.out_axes)

    def __repr__(self) -> str:
        return f"<pir.vmap of {self.function!r}>"

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for such arguments, as a jit function gives it."""
        return self._compiled.program(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (b := builder_of(args, kwargs)) is not None:
            if b.interpreter is not None:
                return run_on_values(b, self, *args, **kwargs)
            with b.located(b.place):
                return self._on_values(b, args, kwargs)
        if _is_compiled(self.function):
            try:
                return self._compiled(*args, **kwargs)
            except Refusal:  # as for results whose dtypes differ from lane to lane
                pass
        return self._on_arrays(args, kwargs)

    def _on_values(self, b: Builder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counts, results = [], list[Any]()

        def measured(x: Any, axis: int) -> Value:
            x = b.value(x)
            counts.append(b.dims(x)[lanes.checked_axis(axis, x.rank, "in_axes")])
            return x

        given, named = self.arguments(measured, args, kwargs)

        def lane(i: Value) -> list[Value]:
            slices, named_slices = self.arguments(lambda x, axis: b.index(x, i, axis), given, named)
            result = run_on_values(b, self.function, *slices, **named_slices)
            results.append(lanes.along_axes(lambda x, _: b.value(lanes.as_result(x)), result, 0, "out_axes"))
            return list(values_in(results))

        stacks = map_lanes(b, lanes.common_count(b, counts), lane)
        return lanes.along_axes(
            functools.partial(lanes.placed, b), filled(results[0], stacks), self.out_axes, "out_axes"
        )

    def _on_arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counts = []

        def in_front(x: Any, axis: int) -> np.ndarray:
            array = x if isinstance(x, np.ndarray) else host_array(x) if hasattr(x, "__dlpack__") else np.asarray(x)
            assert array is not None
            array = np.moveaxis(array, lanes.checked_axis(axis, array.ndim, "in_axes"), 0)
            counts.append(len(array))
            return array

        given, named = self.arguments(in_front, args, kwargs)
        count = lanes.common_count(Builder(), counts)
        if not count:  # only a tracing can tell the results' dtypes and shapes
            return self._compiled(*args, **kwargs)
        columns: list[list[Any]] = []
        for i in range(count):
            slices, named_slices = self.arguments(lambda x, _, i=i: x[i], given, named)  # type: ignore[misc]
            outline, leaves = _taken_apart(self.function(*slices, **named_slices))
            if not i:
                first, columns = outline, [[] for _ in leaves]
            elif outline != first:
                raise RunError(UNEQUAL_LANES)
            for column, leaf in zip(columns, leaves, strict=True):
                column.append(leaf)
        rest = iter(columns)
        return lanes.along_axes(lambda _, axis: _stacked(next(rest), axis), first, self.out_axes, "out_axes")


def _taken_apart(result: Any) -> tuple[Any, list[Any]]:
    """`result` with a shape, as text, in the place of each array; and copies of those, which a later lane may write."""
    leaves = []

    def outline(x: Any, _: int) -> str:
        leaves.append(x.copy() if isinstance(lanes.as_result(x), np.ndarray) else x)
        return str(np.shape(x))

    return lanes.along_axes(outline, result, 0, "out_axes"), leaves


def _stacked(column: list[Any], axis: int | None) -> Any:
    """A Python number takes the dtype of the other lanes."""
    kinds = {getattr(x, "dtype", type(x)): x for x in column}
    stack = np.array(column, np.result_type(*kinds.values()))
    return stack[0] if axis is None else np.moveaxis(stack, 0, lanes.checked_axis(axis, stack.ndim, "out_axes"))
