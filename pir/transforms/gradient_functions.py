"""The gradient of a function.

The function is traced into a program of its own, whose inputs are its variables and whatever it closes over. That
program is differentiated and then called, so an outer gradient finds only ordinary ops.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_inexact
from pir.building.builder import Builder
from pir.building.inlining import inline
from pir.building.tracing import builder_of, filled, mapped, run_on_values, tracing, values_in
from pir.capture import JitFunction, Refusal, jit
from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.constant import ConstantOp
from pir.dialects.control import ProgramOp, ReturnOp, captures, terminator, walk
from pir.dialects.effects import AssignOp, CurrentOp, weight_of
from pir.dialects.modes import is_flag
from pir.dialects.program import Module, Program
from pir.dialects.state import assigned_in, thread_state
from pir.errors import InputError, PirError, suggestion
from pir.passes.autodiff import differentiate
from pir.passes.autodiff.flow import substitute
from pir.passes.rewrite import erase


class GradientFunction:
    """Takes what `function` takes, and gives a list: with `value` the loss; the gradients; and with `others` the rest
    of the function's results. `names` are parameters, or else weights of `owner`."""

    def __init__(
        self, function: Callable[..., Any], names: list[str], owner: Program | None, value: bool, others: bool
    ) -> None:
        try:
            self.__signature__ = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"the parameters of {function!r} have no names: wrap it in a function") from None
        self.__name__ = "value_and_" * value + f"grad_{getattr(function, '__name__', 'function')}"
        self._function, self._names, self._owner, self._value, self._others = function, names, owner, value, others
        self._compiled = jit(self, **function.options if isinstance(function, JitFunction) else {})
        known = self.__signature__.parameters
        for name in names if owner is None else ():
            if name not in known:
                hint = suggestion(name, known) or f"; there are: {', '.join(map(repr, known)) or 'none'}"
                raise InputError(f"the function has no parameter {name!r}{hint}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        b = builder_of(args, kwargs, _closed_over(self._function))
        if b is None:
            return self._on_arrays(args, kwargs)
        with b.located(b.place):
            try:
                bound = self.__signature__.bind(*args, **kwargs)
            except TypeError as error:
                raise InputError(str(error)) from None
            if self._owner is None and any(name not in bound.arguments for name in self._names):
                _add_defaults(b, bound)
            return self._traced(b, bound)

    def _on_arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A function that pir.jit refuses, as for lack of its source, can still be run on values, once for each call."""
        try:
            return self._compiled(*args, **kwargs)
        except Refusal as refusal:
            if isinstance(self._function, JitFunction):
                raise
            try:
                with tracing(b := Builder()):
                    results = self(*args, **kwargs)
            except (PirError, TypeError):
                raise refusal from None
        return filled(results, b.build(*values_in(results))())

    def _traced(self, b: Builder, bound: inspect.BoundArguments) -> list[Any]:
        if self._owner is None:
            variables = {name: _variables(b, name, bound.arguments[name]) for name in self._names}
        else:
            variables = b.shared.trained(self._owner, self._names)
        given, others = list(values_in(variables)), list[Any]()
        if not given:
            raise InputError(f"there is no tensor in {', '.join(map(repr, self._names))}")

        def forward(*arguments: Value) -> list[Any]:
            if self._owner is None:
                bound.arguments.update(filled(variables, arguments))
            results = run_on_values(b, self._function, *bound.args, **bound.kwargs)
            loss, *rest = results if isinstance(results, tuple | list) and results else [results]
            if loss is None or isinstance(loss, tuple | list | dict):
                raise InputError(f"the loss is the function's first result, which must be a tensor, not {loss!r}")
            others.extend(rest if self._others else ())
            return [loss, *values_in(others)]

        with b.inlining():
            block = b.region([x.type for x in given], forward)
        touched = {op.key: op.result for op in map(weight_of, _state_under(block))}
        entering = {key: b.current(*b.wrap([weight])).ssa for key, weight in touched.items()}
        arguments = {x.ssa: argument for x, argument in zip(given, block.args, strict=True)}
        if self._owner is not None:  # the function reads the weights themselves
            entering |= {key: arguments[weight] for key, weight in touched.items() if weight in arguments}
        assigned, leaving = assigned_in(block), thread_state(block, entering)
        terminator(block).operands = [*terminator(block).operands, *(leaving[key] for key in assigned)]
        if self._owner is not None:
            for op in ops_of(block):
                substitute(op, arguments)
            given = [*map(b.current, given)]
        module, closed = _isolated(b, block)
        differentiate(module, module.op.names[: len(given)], self._value, others=True)
        outputs = inline(b, module.program(), [*given, *b.wrap(closed)])
        for weight in reversed(assigned.values()):
            b.assign(b.wrap(weight.results)[0], outputs.pop())
        loss, outputs = outputs[: self._value], outputs[self._value :]
        gradients = filled(variables, outputs)
        return [*loss, *(gradients[name] for name in self._names), *filled(others, outputs[len(given) :])]


def _add_defaults(b: Builder, bound: inspect.BoundArguments) -> None:
    """A jit function must read a default as it reads all that is outside it."""
    given = set(bound.arguments)
    bound.apply_defaults()
    for name in bound.arguments if b.interpreter is not None else ():
        parameter = bound.signature.parameters[name]
        if name not in given and parameter.default is not parameter.empty:
            bound.arguments[name] = b.interpreter.attribute_as_values(parameter, "default")


def _state_under(block: Block) -> list[SSAValue]:
    """The weights that `block` assigns, or of which it reads the current value."""
    return [op.weight for op in walk(block) if isinstance(op, AssignOp | CurrentOp)]


def _variables(b: Builder, name: str, argument: Any) -> Any:
    tree = mapped(b.value, argument)
    for x in values_in(tree):
        if not is_inexact(x.dtype):
            raise InputError(f"{name!r} has dtype {x.dtype}, and only floating-point values have gradients")
    return tree


def _closed_over(function: Any) -> list[Value]:
    """The values that a function names outside itself. They tell its builder where no argument does."""
    if isinstance(function, GradientFunction):
        return _closed_over(function._function)
    if not inspect.isfunction(function):
        return []
    try:
        nonlocals = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a name that is not yet bound
        return []
    named = map(function.__globals__.get, function.__code__.co_names)
    return [x for x in (*nonlocals, *named) if isinstance(x, Value)]


def _isolated(b: Builder, block: Block) -> tuple[Module, Sequence[SSAValue]]:
    """`block` as a program, and the values from outside it, which are now its last inputs."""
    twins, closed = dict[SSAValue, SSAValue](), []
    for value in captures(block):
        if isinstance(value.owner, ConstantOp) or is_flag(value.owner):  # types, or which ops run, may follow from it
            block.insert_op_before(value.owner.clone(twins), cast(Op, block.first_op))
        else:
            twins[value] = block.insert_arg(value.type, len(block.args))
            closed.append(value)
    for op in ops_of(block):
        substitute(op, twins)
    end = terminator(block)
    erase(end)
    names = ("loss", *(f"out{i}" for i in range(1, len(end.operands))))
    block.add_op(ReturnOp.make(end.operands, {"names": names}, end.place))
    count = len(block.args)
    settings = {"names": tuple(f"x{i}" for i in range(count)), "dims": ((),) * count}
    return Module(ProgramOp.make([], settings, b.place, [block]), {}), closed
