"""`pir.jvp` and `pir.vjp`: the products of a function's Jacobian with a vector."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pir import api
from pir.base.dtypes import is_complex, is_inexact
from pir.base.ports import show_shape
from pir.building.builder import Builder
from pir.building.inlining import inline
from pir.building.tracing import builder_of, filled, mapped, values_in
from pir.calls.calling import included
from pir.capture import JitFunction, jit
from pir.capture.library.passing import by_parts
from pir.dialects.array import ArrayCreateOp
from pir.dialects.building.value import Value
from pir.dialects.program import Program
from pir.dialects.types import ArrayType
from pir.errors import InputError
from pir.executor.executable import Executable
from pir.passes.autodiff.forward import push_forward
from pir.passes.autodiff.pullback import pull_back
from pir.transforms.staging import (
    Function,
    builder_for,
    call,
    on_arrays,
    options_of,
    results_in,
    staged,
    variables_in,
)


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative along `tangents`, in the same form. It keeps no tape.

    `tangents` has the form and the shapes of `primals`. None stands for zeros, and for what is not floating-point.
    """
    _check_function("jvp", function)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InputError("jvp takes its primals and its tangents as tuples, as in jvp(f, (x,), (v,))")
    b = builder_for(function, primals, tangents)
    if b is None:
        return on_arrays(_compiled(jvp, function), function, (function, tuple(primals), tuple(tangents)), {})
    with b.located(b.place):
        return _pushed(b, function, primals, tangents)


def vjp(function: Function, /, *primals: Any) -> tuple[Any, Pullback]:
    """`function(*primals)`, and its pullback: a function from a gradient of that result to a tuple of the primals'."""
    _check_function("vjp", function)
    if builder_for(function, primals) is None:
        parts = on_arrays(_compiled(_forward_pass, function), function, (function, primals), {})
    else:
        parts = _forward_pass(function, primals)
    return parts[0], Pullback(*parts)


def _check_function(name: str, function: Any) -> None:
    if not callable(function):
        raise InputError(f"{name} takes a function, not a {type(function).__name__}")


def _compiled(transform: Function, function: Function) -> JitFunction:
    """The user's function is an argument, so that a lambda that is made anew for each call is compiled only once."""
    return _shared_jit(transform, inspect.isfunction(function), tuple(sorted(options_of(function).items())))


@functools.lru_cache(16)
def _shared_jit(transform: Function, is_plain: bool, options: tuple[tuple[str, Any], ...]) -> JitFunction:
    return jit(functools.partial(by_parts, transform) if is_plain else functools.partial(transform), **dict(options))


def _beside(form: Any, tree: Any, what: str) -> Iterator[tuple[Any, Any]]:
    """Each leaf of `form`, and what `tree` has in its place. None in `tree` stands for all that is there."""
    if isinstance(form, Mapping):
        if tree is not None and not (isinstance(tree, Mapping) and tree.keys() == form.keys()):
            raise InputError(f"{what} must have a dict with the keys {list(form)}, but has {_shown(tree)}")
        for key, item in form.items():
            yield from _beside(item, None if tree is None else tree[key], what)
    elif isinstance(form, tuple | list):
        if tree is not None and not (isinstance(tree, tuple | list) and len(tree) == len(form)):
            raise InputError(f"{what} must have {_shown(form)}, but has {_shown(tree)}")
        for index, item in enumerate(form):
            yield from _beside(item, None if tree is None else tree[index], what)
    else:
        yield form, tree


def _shown(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"the keys {list(tree)}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else "one tensor"


def _like(b: Builder, given: Any, x: Value, what: str) -> Value:
    """`given` as a value of the dtype of `x`, whose shape it must have. None gives zeros."""
    if isinstance(x.type, ArrayType):
        return _like_each(b, given, x, what)
    if given is None:
        return b.zeros_like(x)
    y = b.value(given)
    if isinstance(y.type, ArrayType):
        raise InputError(f"{what} is a list, where there must be a tensor")
    _check_dtype(y.dtype, x.dtype, what)
    pairs = list(zip(y.shape, x.shape, strict=False))
    if y.rank != x.rank or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise InputError(f"{what} has the shape {show_shape(y.shape)}, but must have {show_shape(x.shape)}")
    for axis, pair in enumerate(pairs):
        if None in pair:
            y = b.check(y, b.dim(y, axis) == b.dim(x, axis), f"{what} must have the shape of its value")
    return b.narrowed(y.astype(x.dtype), x.type)


def _like_each(b: Builder, given: Any, items: Value, what: str) -> Value:
    if given is not None and not (isinstance(given, Value) and isinstance(given.type, ArrayType)):
        raise InputError(f"{what} must be a list whose length is known only in the run, as its value is")
    count = b.length(items)
    if given is not None:
        count = b.check(count, b.length(given) == count, f"{what} must have the length of its list")

    def trip(i: Value, done: Value) -> list[Value]:
        return [i + 1 < count, i + 1, b.append(done, _like(b, None if given is None else given[i], items[i], what))]

    return b.loop(count > 0, [b.value(0), b.emit(ArrayCreateOp, type=items.type)], trip)[1]


def _check_dtype(found: np.dtype[Any], wanted: np.dtype[Any], what: str) -> None:
    if is_complex(found) and not is_complex(wanted):
        raise InputError(f"{what} is complex, but its value is real")


def _pushed(b: Builder, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    leaves = list(_beside(primals, tangents, "the tangent"))
    given = [variables_in(b, "a primal that has a tangent", x) for x, t in leaves if t is not None]
    seeds = [_like(b, t, x, "a tangent") for x, t in zip(given, [t for _, t in leaves if t is not None], strict=True)]
    results: list[Any] = []

    def forward(*variables: Value) -> list[Value]:
        rest, each = iter(variables), iter(leaves)
        arguments = mapped(lambda x: x if next(each)[1] is None else next(rest), primals)
        results.append(results_in(b, call(b, function, arguments, {})))
        return list(values_in(results))

    stage = staged(b, given, forward)
    count = len(list(values_in(results)))
    push_forward(stage.module, range(len(given)), range(count))
    outputs = inline(b, stage.module.program(), [*stage.arguments, *seeds])
    return filled(results[0], stage.assign(b, outputs[:-count])), filled(results[0], outputs[-count:])


class _Backward:
    """The backward pass of one tracing. `results` and `primals` are trees, with the types of their tensors for leaves."""

    def __init__(self, program: Program, results: Any, primals: Any, options: dict[str, Any]) -> None:
        self.program, self.results, self.primals, self._options = program, results, primals, options

    @functools.cached_property
    def executable(self) -> Executable:
        return api.compile(self.program, **self._options)


def _forward_pass(function: Function, primals: tuple[Any, ...]) -> tuple[Any, list[Value], _Backward]:
    """The result, what the backward pass needs of the forward pass, and that backward pass."""
    b = builder_for(function, primals)
    assert b is not None
    with b.located(b.place):
        variables = tuple(variables_in(b, f"primal {index}", x) for index, x in enumerate(primals))
        given, results = list(values_in(variables)), list[Any]()

        def forward(*arguments: Value) -> list[Value]:
            results.append(results_in(b, call(b, function, filled(variables, arguments), {})))
            return list(values_in(results))

        stage = staged(b, given, forward)
        smooth = [index for index, y in enumerate(values_in(results)) if is_inexact(y.dtype)]
        count = len(stage.module.op.end.operands)
        backward = pull_back(stage.module, range(len(given)), smooth).program()
        outputs = inline(b, stage.module.program(), stage.arguments)
        result = filled(results[0], stage.assign(b, outputs[:count]))
    return result, outputs[count:], _Backward(backward, _types(results[0]), _types(variables), options_of(function))


def _types(tree: Any) -> Any:
    return mapped(lambda x: None if x is None else x.type, tree)


class Pullback:
    """Made by `pir.vjp`. It holds what the forward pass kept, and may be called any number of times."""

    def __init__(self, result: Any, residuals: list[Any], backward: _Backward) -> None:
        self._residuals, self._backward = residuals, backward
        self._results = [y for _, y in _beside(backward.results, result, "the result")]

    def __call__(self, gradient: Any, /) -> tuple[Any, ...]:
        """`gradient` has the form and the shapes of the result. None stands for zeros."""
        program, b = self._backward.program, builder_of(gradient, self._results)
        leaves = zip(_beside(self._backward.results, gradient, "the gradient"), self._results, strict=True)
        pairs = [(g, y) for (type_, g), y in leaves if type_ is not None and is_inexact(type_.dtype)]
        names = [port.name for port in program.inputs]
        if b is None:
            seeds = [_array_like(g, y) for g, y in pairs]
            outputs = self._backward.executable.run(dict(zip(names, [*seeds, *self._residuals], strict=True)))
            outputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in outputs]
        else:
            with b.located(b.place):
                seeds = [_like(b, g, b.value(y), "a gradient") for g, y in pairs]
                outputs = included(b, program, dict(zip(names, [*seeds, *self._residuals], strict=True)), {})
        rest = iter(outputs)
        return mapped(lambda _: next(rest), self._backward.primals)


def _array_like(given: Any, y: Any) -> Any:
    """As `_like`, for a result that a run has given."""
    if isinstance(y, list):
        return [_array_like(g, item) for item, g in _beside(y, given, "the gradient")]
    if given is None:
        return np.zeros(y.shape, y.dtype)
    g = given if hasattr(given, "shape") else np.asarray(given)
    if tuple(g.shape) != tuple(y.shape):
        raise InputError(f"a gradient has the shape {show_shape(g.shape)}, but must have {show_shape(y.shape)}")
    if not isinstance(g, np.ndarray | np.generic):
        return g
    _check_dtype(g.dtype, y.dtype, "a gradient")
    return np.asarray(g, y.dtype)
