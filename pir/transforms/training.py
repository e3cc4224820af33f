"""Gradients of programs and of functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from pir.base.dtypes import is_inexact
from pir.base.ports import is_position
from pir.dialects.program import Module, Program, ProgramWeights
from pir.errors import InputError
from pir.passes.autodiff import differentiate

Names = str | Iterable[str]
Positions = int | Sequence[int]
Function = Callable[..., Any]


@overload
def grad(program: Program, wrt: Names | Positions = 0) -> Program: ...
@overload
def grad(program: Function, wrt: Names | Positions = 0) -> Function: ...
def grad(program: Program | Function, wrt: Names | Positions = 0) -> Function:
    """Gives a function that computes the gradient of a function, or a program that computes that of a program.

    The loss is the sum of the first result. The gradient passes through the loops and branches that the run took. The
    new function has the same parameters, and is compiled as a jit function is, so make it once and keep it. It has a
    `program` method too.

    - If `wrt` is a position, the function gives that argument's gradient. A tuple of positions gives a tuple.
    - If `wrt` has names, it gives a list, as a program always does. The names are parameters of a function, or inputs or
      weights of a program. `wrt=program.weights` stands for all its floating-point weights.

    For example:

        slope = pir.grad(lambda x, power: np.sum(x**power))
        assert slope(np.array([1.0, 3.0]), 2).tolist() == [2, 6]
    """
    return _differentiated(program, wrt, value=False, others=False)


@overload
def value_and_grad(program: Program, wrt: Names | Positions = 0, *, other_outputs: bool = False) -> Program: ...
@overload
def value_and_grad(program: Function, wrt: Names | Positions = 0, *, other_outputs: bool = False) -> Function: ...
def value_and_grad(program: Program | Function, wrt: Names | Positions = 0, *, other_outputs: bool = False) -> Function:
    """As `grad`, but the result is the loss and then the gradient, from one run.

    With `other_outputs`, the results after the first follow those.
    """
    return _differentiated(program, wrt, value=True, others=other_outputs)


def _differentiated(program: Program | Function, wrt: Any, value: bool, others: bool) -> Function:
    if not callable(program):
        raise InputError(
            f"expected a Program, from pir.load or Builder.build, or a function, not a {type(program).__name__}"
        )
    names: list[Any] = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Iterable) else [wrt]
    if names and all(map(is_position, names)):
        if not isinstance(program, Program):
            from pir.transforms.positions import PositionalGradient  # a program's gradient needs no tracer

            return PositionalGradient(program, wrt if is_position(wrt) else names, value, others)
        names = [_input_at(program, position) for position in names]
    if owner := wrt.program if isinstance(wrt, ProgramWeights) else None:
        names = [name for name in names if is_inexact(owner._weights.entries[name].weight.dtype)]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"wrt must name one or more inputs or weights, as in ['w', 'b'], or be a position, not {wrt!r}"
        )
    if not isinstance(program, Program):
        from pir.transforms.gradient_functions import GradientFunction

        return GradientFunction(program, names, owner, value, others)
    if owner:  # it may have been called, and its weights have other names here
        renamed = {identity: name for name, identity in program._identities.items()}
        names = [renamed.get(owner._identity(name), name) for name in names]
    module = Module.of(program)
    if module.recipe:
        module.recipe.require_program("differentiate")
    differentiate(module, names, value, others)
    return Program(module.op, module.weights, identities=program._identities)


def _input_at(program: Program, position: int) -> str:
    if not 0 <= position < len(program.inputs):
        raise InputError(f"wrt is {position}, but the program has {len(program.inputs)} inputs, counted from 0")
    return program.inputs[position].name
