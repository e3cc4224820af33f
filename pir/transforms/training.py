"""Gradients of programs and of functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

from pir.base.dtypes import is_inexact
from pir.dialects.program import Module, Program, ProgramWeights
from pir.errors import InputError
from pir.passes.autodiff import differentiate
from pir.transforms.gradient_functions import GradientFunction

Names = str | Iterable[str]
Function = Callable[..., Any]


@overload
def grad(program: Program, wrt: Names) -> Program: ...
@overload
def grad(program: Function, wrt: Names) -> Callable[..., list[Any]]: ...
def grad(program: Program | Function, wrt: Names) -> Function:
    """A program or a function with the same inputs, that gives the gradients of the loss: one for each name in `wrt`.

    The loss is the sum of the first output. `wrt` names inputs or weights of a program, or parameters of a function.
    The `weights` of a program stand for all of them that are floating-point.
    """
    return _differentiated(program, wrt, value=False, others=False)


@overload
def value_and_grad(program: Program, wrt: Names, *, other_outputs: bool = False) -> Program: ...
@overload
def value_and_grad(program: Function, wrt: Names, *, other_outputs: bool = False) -> Callable[..., list[Any]]: ...
def value_and_grad(program: Program | Function, wrt: Names, *, other_outputs: bool = False) -> Function:
    """As `grad`, with the loss before the gradients. With `other_outputs`, the outputs after the first follow them."""
    return _differentiated(program, wrt, value=True, others=other_outputs)


def _differentiated(program: Program | Function, wrt: Names, value: bool, others: bool) -> Function:
    if not callable(program):
        raise InputError(
            f"expected a Program, from pir.load or Builder.build, or a function, not a {type(program).__name__}"
        )
    names = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Iterable) else []
    if owner := wrt.program if isinstance(wrt, ProgramWeights) else None:
        names = [name for name in names if is_inexact(owner._weights.entries[name].weight.dtype)]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"wrt must name one or more inputs or weights, as in ['w', 'b'], not {wrt!r}")
    if not isinstance(program, Program):
        return GradientFunction(program, names, owner, value, others)
    if owner:  # it may have been called, and its weights have other names here
        renamed = {identity: name for name, identity in program._identities.items()}
        names = [renamed.get(owner._identity(name), name) for name in names]
    module = Module.of(program)
    if module.recipe:
        module.recipe.require_program("differentiate")
    differentiate(module, names, value, others)
    return Program(module.op, module.weights, identities=program._identities)
