"""What all derivatives of functions share.

A function is traced into a program of its own, whose inputs are its variables and whatever it closes over. That program
is differentiated and then called, so an outer derivative finds only ordinary ops.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_inexact
from pir.building.builder import Builder
from pir.building.lanes import Mapped
from pir.building.tracing import builder_of, filled, mapped, run_on_values, tracing, values_in
from pir.capture import JitFunction, Refusal, jit
from pir.dialects.base import ops_of
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.control import terminator, walk
from pir.dialects.effects import AssignOp, CurrentOp, first_send, weight_of
from pir.dialects.program import Module, Program
from pir.dialects.state import assigned_in, thread_state
from pir.errors import InputError, PirError
from pir.passes.autodiff.flow import substitute
from pir.passes.autodiff.isolating import as_module, close

Function = Callable[..., Any]


@dataclass
class Staged:
    module: Module
    """It gives the function's outputs, and then the new value of each weight in `assigned`."""
    arguments: list[Value]
    """For its inputs: the variables, and then what the function closes over."""
    assigned: list[WeightOp]

    def assign(self, b: Builder, outputs: Sequence[Value]) -> list[Value]:
        """Gives the weights their new values, which are the last of `outputs`. Returns the others."""
        count = len(outputs) - len(self.assigned)
        for weight, x in zip(self.assigned, outputs[count:], strict=True):
            b.assign(b.wrap(weight.results)[0], x)
        return list(outputs[:count])


def staged(b: Builder, given: Sequence[Value], forward: Callable[..., Sequence[Any]], weights: bool = False) -> Staged:
    """Traces `forward`, which takes a value for each of `given`. If those are `weights`, it reads them by itself."""
    with b.inlining():
        block = b.region([x.type for x in given], forward)
    if send := first_send(block):
        raise InputError("a stream has no gradient: differentiate the part that computes the loss", send.place)
    touched = {op.key: op.result for op in map(weight_of, _state_under(block))}
    entering = {key: b.current(*b.wrap([weight])).ssa for key, weight in touched.items()}
    arguments: dict[SSAValue, SSAValue] = {x.ssa: argument for x, argument in zip(given, block.args, strict=True)}
    if weights:
        entering |= {key: arguments[weight] for key, weight in touched.items() if weight in arguments}
    assigned, leaving = assigned_in(block), thread_state(block, entering)
    terminator(block).operands = [*terminator(block).operands, *(leaving[key] for key in assigned)]
    if weights:
        for op in ops_of(block):
            substitute(op, arguments)
        given = [*map(b.current, given)]
    closed = b.wrap(close(block))
    return Staged(as_module(block, {}, b.place), [*given, *closed], [*assigned.values()])


def _state_under(block: Block) -> list[SSAValue]:
    """The weights that `block` assigns, or of which it reads the current value."""
    return [op.weight for op in walk(block) if isinstance(op, AssignOp | CurrentOp)]


def call(b: Builder, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A program takes its inputs by position here too."""
    if isinstance(function, Program):
        if len(args) > len(function.inputs):
            raise InputError(f"the program has {len(function.inputs)} inputs, but is given {len(args)}")
        named = dict(zip([port.name for port in function.inputs], args, strict=False))
        return run_on_values(b, function, **named, **kwargs)
    return run_on_values(b, function, *args, **kwargs)


def _tensor(b: Builder, x: Any, what: str) -> Value:
    if not isinstance(x, Value | int | float | complex) and not hasattr(x, "__array__"):
        advice = "a derivative takes numbers and arrays, in tuples, named tuples, lists and dicts"
        raise InputError(f"{what} has a {type(x).__name__}; {advice}")
    return b.value(x)


def variables_in(b: Builder, what: str, argument: Any) -> Any:
    """`argument`, with values for its numbers and arrays, which must be floating-point."""
    tree = mapped(lambda x: _tensor(b, x, what), argument)
    for x in values_in(tree):
        if not is_inexact(x.dtype):
            problem = f"{what} has dtype {x.dtype}, and only floating-point values have gradients"
            raise InputError(f"{problem}; pass floats, such as 2.0 in place of 2")
    return tree


def results_in(b: Builder, results: Any) -> Any:
    """`results`, with values for its numbers and arrays."""
    tree = mapped(lambda x: None if x is None else _tensor(b, x, "the result"), results)
    if not list(values_in(tree)):
        raise InputError(f"the function gives {results!r}, and no tensor to differentiate")
    return tree


class Derivative:
    """A function with the parameters of `function`, that is compiled when it is called on plain arrays."""

    def __init__(self, function: Function, signature: inspect.Signature, prefix: str) -> None:
        self.__signature__ = signature
        self.__name__ = f"{prefix}_{getattr(function, '__name__', 'function')}"
        self._function, self.__pir_source__ = function, innermost(function)
        self._compiled = jit(self, **options_of(function))

    def __repr__(self) -> str:
        return f"<pir derivative {self.__name__}{self.__signature__}>"

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for such arguments, as a jit function gives it."""
        return self._compiled.program(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        b = builder_for(self._function, args, kwargs)
        if b is None:
            return on_arrays(self._compiled, self._function, args, kwargs)
        with b.located(b.place):
            try:
                bound = self.__signature__.bind(*args, **kwargs)
            except TypeError as error:
                raise InputError(str(error)) from None
            return self._traced(b, bound)

    def _traced(self, b: Builder, bound: inspect.BoundArguments) -> Any:
        raise NotImplementedError


def add_defaults(b: Builder, bound: inspect.BoundArguments) -> None:
    """A jit function must read a default as it reads all that is outside it."""
    given = set(bound.arguments)
    bound.apply_defaults()
    for name in bound.arguments if b.interpreter is not None else ():
        parameter = bound.signature.parameters[name]
        if name not in given and parameter.default is not parameter.empty:
            bound.arguments[name] = b.interpreter.attribute_as_values(parameter, "default")


def innermost(function: Function) -> Function:
    """The user's function under all maps and derivatives. An error that has no other place names its line."""
    while isinstance(function, Derivative | Mapped):
        function = function._function if isinstance(function, Derivative) else function.function
    return function


def options_of(function: Function) -> dict[str, Any]:
    """Those with which a derivative of `function` is compiled."""
    inner = innermost(function)
    return inner.options if isinstance(inner, JitFunction) else {}


def builder_for(function: Function, *arguments: Any) -> Builder | None:
    """The values that a function names outside itself tell its builder where no argument does."""
    function = innermost(function)
    if not inspect.isfunction(function):
        return builder_of(arguments)
    try:
        nonlocals = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a name that is not yet bound
        return builder_of(arguments)
    named = map(function.__globals__.get, function.__code__.co_names)
    return builder_of(arguments, [x for x in (*nonlocals, *named) if isinstance(x, Value)])


def on_arrays(compiled: JitFunction, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `compiled`, which is a derivative of `function`.

    A function that pir.jit refuses, as for lack of its source, can still be run on values, once for each call.
    """
    try:
        return compiled(*args, **kwargs)
    except Refusal as refusal:
        if isinstance(innermost(function), JitFunction):
            raise
        try:
            with tracing(b := Builder()):
                results = compiled.__wrapped__(*args, **kwargs)
        except (PirError, TypeError):
            raise refusal from None
    except PirError as error:
        error.at(Builder().place)
        raise
    return filled(results, b.build(*values_in(results))())
